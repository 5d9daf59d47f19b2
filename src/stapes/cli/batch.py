"""Transcribe a folder or a manifest on Ray, into JSON Lines or Parquet. Run it again to resume."""

import argparse
import logging
import os
import signal
from pathlib import Path

from stapes.cli.engine_flags import add_engine_flags, engine_choices
from stapes.cli.ray_flags import add_ray_flags
from stapes.cli.speech_flags import add_speech_flags, speech_choices
from stapes.errors import StapesError
from stapes.settings import make_settings

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("source", metavar="INPUT", help='a folder, or JSON Lines with "audio", that every node can read')
    flag("-o", "--output", type=Path, required=True, metavar="FILE", help="ending in .jsonl or .parquet")
    flag("--word-times", action="store_true", help="give each segment its words")
    add_ray_flags(parser)
    add_speech_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from stapes.cli.progress import Progress
    from stapes.cluster.batch import transcribe_all
    from stapes.cluster.connection import connected, require_ray
    from stapes.cluster.ledger import open_ledger
    from stapes.cluster.rows import SUFFIXES
    from stapes.cluster.tasks import list_tasks
    from stapes.cluster.workers import claim_for
    from stapes.speech.options import make_options

    require_ray()
    output, options = arguments.output, speech_choices(arguments)
    if output.suffix.lower() not in SUFFIXES:
        raise StapesError(f"the output must end in {' or '.join(SUFFIXES)}, not {output}")
    if output.exists() and os.path.exists(arguments.source) and output.samefile(arguments.source):
        raise StapesError("the output cannot be the manifest itself")
    make_options(**options)
    settings = make_settings(**engine_choices(arguments))
    tasks, failed = list_tasks(arguments.source, settings, options, arguments.word_times), 0
    with open_ledger(output) as ledger:
        missing = ledger.missing(tasks)
        if len(missing) < len(tasks):
            log.info("%d of %d recordings are done already", len(tasks) - len(missing), len(tasks))
        if missing:
            with connected(arguments.ray_address), Progress(len(missing)) as progress:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                claim = claim_for(settings, arguments.cpus_per_worker)
                for rows in transcribe_all(missing, claim, options, arguments.max_workers):
                    ledger.add(rows)
                    with progress.between_files(len(rows)):
                        for row in rows:
                            progress.hear(row["duration"] or 0, row["duration"] or 0)
                            if row["error"] is not None:
                                failed += 1
                                log.error("%s: %s", row["audio"], row["error"])
        ledger.publish(tasks)
    log.info("Wrote %s: %d recordings, of which %d failed", output, len(tasks), failed)
    return int(bool(failed))
