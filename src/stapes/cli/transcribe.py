"""`stapes transcribe`: recordings in, and transcripts out to standard output or to files."""

import argparse
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from stapes.audio.listing import STANDARD_INPUT, Listing, list_sources
from stapes.cli.args import (
    add_engine_flags,
    add_field_flag,
    add_transcription_flags,
    engine_args,
    transcription_args,
)
from stapes.cli.output.writers import FileWriter, Output, StdoutWriter, add_output_flags, print_notice
from stapes.cli.parser import FlagParser
from stapes.errors import StapesError
from stapes.speech.live.options import LiveFields, make_live_options
from stapes.speech.options import SPEAKER_COUNT_FIELDS, make_options
from stapes.utils.files import require_path
from stapes.utils.heap import collecting_rarely

if TYPE_CHECKING:
    from stapes.llm import LLM


def add_arguments(parser: FlagParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a recording, a folder of them, or - for standard input"
    )
    add_output_flags(parser)
    live = parser.group("live audio")
    live("--live", action="store_true", help="with -, give text while the audio is still coming")
    live("--rate", type=int, metavar="HZ", help="of 16-bit mono samples without a header (default: 16000)")
    add_field_flag(live, "chunk_ms", LiveFields.model_fields["chunk_ms"])
    add_transcription_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from stapes.cli.progress import Progress

    options = transcription_args(arguments)
    output = Output(arguments)
    if "diarized_json" in output.formats and arguments.channels != "separate":
        options["spk"] = True
    if arguments.live and arguments.files != [STANDARD_INPUT]:
        raise StapesError("--live takes only -, for audio that is piped in")
    if not arguments.live and (arguments.rate or arguments.chunk_ms):
        raise StapesError("--rate and --chunk-ms need --live")
    # A mistake should not have to wait for the model.
    if arguments.live:
        # The track is chosen before the session gets any audio.
        session_options = options | {"audio_track": None}
        options["chunk_ms"] = make_live_options(chunk_ms=arguments.chunk_ms, **session_options).chunk_ms
    else:
        make_options(**options)
    if STANDARD_INPUT in arguments.files and (sys.stdin is None or sys.stdin.isatty()):
        raise StapesError("- stands for one recording piped to standard input")
    listing = list_sources(arguments.files)
    _report_listing(listing)
    if not listing.sources:
        return 1
    writer = output.open(listing.sources)

    failed = bool(listing.errors)
    if not (sources := writer.sources):
        return 1 if failed else 0
    if arguments.live:
        return _run_live(arguments, options, output, writer)
    if len(arguments.files) == 1 and arguments.files != [STANDARD_INPUT]:
        require_path(arguments.files[0])  # One of several fails alone, in its turn.
    inputs = [sys.stdin.buffer if source.path == STANDARD_INPUT else source.path for source in sources]
    with (
        _load(arguments) as llm,
        Progress(len(sources)) as progress,
        closing(llm.transcribe_each(inputs, _on_progress=progress.advance, **options)) as results,
    ):
        progress.start()
        for index, result in enumerate(results):
            with progress.between_files():
                try:
                    if isinstance(result, StapesError):
                        raise result
                    for warning in output.warnings(result):
                        print_notice(f"warning: {sources[index].path}: {warning}")
                    writer.write(index, result)
                except StapesError as error:
                    failed = True
                    print_notice(str(error))
                    writer.skip()
    return 1 if failed else 0


@collecting_rarely()
def _load(arguments: argparse.Namespace) -> "LLM":
    from stapes.llm import LLM

    return LLM(**engine_args(arguments))


def _run_live(
    arguments: argparse.Namespace,
    options: dict[str, Any],
    output: Output,
    writer: StdoutWriter | FileWriter,
) -> int:
    """Transcribe standard input as it comes.

    Only plain text can be shown at once. Other formats, and speakers, are written at the end.
    """
    from stapes.cli.live import interrupt_ends_input, live_answers, show_live

    labels = any(options[name] for name in ("spk", "speaker_names", *SPEAKER_COUNT_FIELDS))
    is_plain = output.formats == ["text"] and not labels
    is_saved = isinstance(writer, FileWriter)
    with _load(arguments) as llm, interrupt_ends_input():
        answers = live_answers(llm, arguments.rate, options)
        transcript = show_live(answers, prints_text=is_plain or is_saved)
    if not transcript.duration:
        raise StapesError("no audio came on standard input")
    for warning in output.warnings(transcript):
        print_notice(f"warning: {warning}")
    if is_saved or not is_plain:
        writer.write(0, transcript)
    return 0


def _report_listing(listing: Listing) -> None:
    for complaint in listing.errors:
        print_notice(complaint)
    if listing.skipped:
        print_notice(listing.describe_skipped())
