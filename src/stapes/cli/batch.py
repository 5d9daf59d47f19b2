"""`stapes batch`: transcribe many recordings, here or on a cluster, and resume after a stop."""

import argparse
import logging
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stapes.cli.args import (
    add_engine_flags,
    add_ray_flags,
    add_transcription_flags,
    engine_args,
    transcription_args,
)
from stapes.cli.parser import FlagParser
from stapes.config.engine import EngineSettings
from stapes.config.engine_args import make_settings
from stapes.engine.launch import end_spare_process
from stapes.errors import StapesError
from stapes.speech.options import make_options
from stapes.utils.files import require_path

if TYPE_CHECKING:
    from stapes.cluster.checkpoint import BatchCheckpoint
    from stapes.cluster.rows import Row
    from stapes.cluster.tasks import Task

log = logging.getLogger(__name__)


def add_arguments(parser: FlagParser) -> None:
    flag = parser.add_argument
    flag("source", metavar="INPUT", help='a folder, a .txt list of paths, or JSON Lines with "audio"')
    flag("-o", "--output", type=Path, required=True, metavar="FILE", help="ending in .jsonl or .parquet")
    flag("--word-times", action="store_true", help="give each segment its words")
    add_ray_flags(flag := parser.group("Ray", "any of these flags runs the batch on Ray"))
    flag("--ray", action="store_true", help="start Ray on this machine, unless a cluster is named")
    add_transcription_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from stapes.cluster.checkpoint import open_checkpoint
    from stapes.cluster.connection import require_ray
    from stapes.cluster.rows import SUFFIXES
    from stapes.cluster.tasks import list_tasks

    if _uses_ray(arguments):
        end_spare_process()  # Ray starts the engines.
        require_ray()
    output, options = arguments.output, transcription_args(arguments)
    if output.suffix.lower() not in SUFFIXES:
        raise StapesError(f"the output must end in {' or '.join(SUFFIXES)}, not {output}")
    if output.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
        raise StapesError("a Parquet output needs PyArrow; run `pip install pyarrow`, or write .jsonl")
    if output.exists() and os.path.exists(arguments.source) and output.samefile(arguments.source):
        raise StapesError("the output cannot be the manifest itself")
    require_path(arguments.source)
    make_options(**options)
    settings = make_settings(**engine_args(arguments))
    tasks = list_tasks(arguments.source, settings, options, arguments.word_times)
    with open_checkpoint(output) as checkpoint:
        tasks = [checkpoint.accept_format_1(task) for task in tasks]
        missing = checkpoint.missing(tasks)
        invalid = [task for task in tasks if task.error]
        for task in invalid:
            log.error("%s: %s", task.location, task.error)
        if done := len(tasks) - len(invalid) - len(missing):
            log.info("%d of %d recordings are done already", done, len(tasks))
        try:
            if missing:
                _transcribe(missing, checkpoint, settings, arguments)
        except KeyboardInterrupt:
            log.warning(
                "Stopped with %d recordings done; the same command resumes", checkpoint.count_done(tasks)
            )
            raise
        outdated = checkpoint.outdated(tasks) if missing else []
        failed = len(tasks) - checkpoint.count_done(tasks)
        checkpoint.publish(tasks)
    for task in outdated:
        log.error("%s has changed during the run; the same command does it again", task.name)
    log.info("Wrote %s: %d recordings, of which %d failed", output, len(tasks), failed)
    return 1 if failed or outdated else 0


def _uses_ray(arguments: argparse.Namespace) -> bool:
    from stapes.cluster.connection import cluster_address

    asked = arguments.ray or arguments.cpus_per_worker or arguments.max_workers
    return bool(asked or cluster_address(arguments.ray_address))


def _transcribe(
    tasks: list["Task"],
    checkpoint: "BatchCheckpoint",
    settings: EngineSettings,
    arguments: argparse.Namespace,
) -> None:
    from stapes.cli.progress import Progress

    def save(progress: Progress, rows: list["Row"]) -> None:
        checkpoint.add(rows)
        with progress.between_files(len(rows)):
            for row in rows:
                if row["error"] is not None:
                    progress.advance(0, 0)
                    log.error("%s: %s", row["audio"], row["error"])

    options = transcription_args(arguments)
    if not _uses_ray(arguments):
        from stapes.cluster.local import transcribe_here

        with Progress(len(tasks)) as progress:
            transcribe_here(tasks, settings, options, partial(save, progress), progress)
        return
    # These import the web server, which a batch on this machine need not wait for.
    from stapes.cluster.batch import transcribe_all
    from stapes.cluster.connection import cluster_address, connected
    from stapes.cluster.workers import check_settings, plan_workers

    check_settings(settings)
    # Ray's core reports Ray Data's own way of starting a worker as an error.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    with connected(address := cluster_address(arguments.ray_address)), Progress(len(tasks)) as progress:
        spec = plan_workers(settings, arguments.cpus_per_worker, 1, may_grow=address is not None)
        progress.start()
        for rows in transcribe_all(tasks, spec, options, arguments.max_workers):
            for row in rows:
                if row["error"] is None:
                    progress.advance(row["duration"], row["duration"])
            save(progress, rows)
