"""Transcribe audio or video files, to standard output or to a folder."""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stapes.audio.listing import STANDARD_INPUT, Listing, list_sources
from stapes.cli.engine_flags import add_engine_flags, engine_choices
from stapes.cli.outputs import output_stems, prepare_folder, suffixes, write_atomically
from stapes.cli.speech_flags import add_speech_flags, speech_choices
from stapes.errors import StapesError
from stapes.heap import collecting_rarely
from stapes.speech.formats import FORMATS, render, warnings_for

if TYPE_CHECKING:
    from stapes.llm import LLM
    from stapes.speech.transcript import Transcript


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a recording, a folder of them, or - for standard input"
    )
    parser.add_argument(
        "-f",
        "--format",
        type=_formats,
        action="extend",
        metavar="A,B",
        help=f"any of {', '.join(FORMATS)}, or all (default: text)",
    )
    parser.add_argument(
        "-o", "--output-dir", type=Path, metavar="FOLDER", help="write a file per recording and format"
    )
    live = parser.add_argument_group("live audio")
    live.add_argument("--live", action="store_true", help="with -, give text while the audio is still coming")
    live.add_argument(
        "--rate", type=int, metavar="HZ", help="of 16-bit mono samples without a header (default: 16000)"
    )
    live.add_argument(
        "--chunk-ms", type=int, metavar="N", help="the audio between two readings (default: 500)"
    )
    add_speech_flags(parser)
    add_engine_flags(parser)


def _formats(text: str) -> list[str]:
    if text == "all":  # Speakers cost time, and verbose_json has them when they are asked for.
        return [name for name in FORMATS if name != "diarized_json"]
    names = ["text" if name == "txt" else name for name in text.split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FORMATS)} or all")
    return names


def run(arguments: argparse.Namespace) -> int:
    from stapes.cli.progress import Progress
    from stapes.speech.live.options import make_live_options
    from stapes.speech.options import make_options

    options = speech_choices(arguments)
    formats = arguments.format or ["text"]
    if "diarized_json" in formats and arguments.channels != "separate":
        options["spk"] = True
    if arguments.live and arguments.files != [STANDARD_INPUT]:
        raise StapesError("--live takes only -, for audio that is piped in")
    if not arguments.live and (arguments.rate or arguments.chunk_ms):
        raise StapesError("--rate and --chunk-ms need --live")
    # A mistake should not have to wait for the model.
    if arguments.live:
        options["chunk_ms"] = make_live_options(chunk_ms=arguments.chunk_ms, **options).chunk_ms
    else:
        make_options(**options)
    if STANDARD_INPUT in arguments.files and (sys.stdin is None or sys.stdin.isatty()):
        raise StapesError("- stands for one recording piped to standard input")
    listing = list_sources(arguments.files)
    _report_listing(listing)
    if not (sources := listing.sources):
        return 1
    output = _Output(listing, formats, arguments.output_dir)
    if arguments.live:
        return _run_live(arguments, options, formats, output)

    failed = bool(listing.complaints)
    inputs = [sys.stdin.buffer if source.path == STANDARD_INPUT else source.path for source in sources]
    with (
        _load(arguments) as llm,
        Progress(len(sources)) as progress,
        closing(llm.transcribe_each(inputs, _on_progress=progress.hear, **options)) as results,
    ):
        for index, result in enumerate(results):
            with progress.between_files():
                try:
                    if isinstance(result, StapesError):
                        raise result
                    for warning in max((warnings_for(result, name) for name in formats), key=len):
                        _complain(f"warning: {sources[index].path}: {warning}")
                    output.write(index, result)
                except StapesError as error:
                    failed = True
                    _complain(str(error))
                    output.skip()
    return int(failed)


@collecting_rarely()
def _load(arguments: argparse.Namespace) -> "LLM":
    from stapes.llm import LLM

    return LLM(**engine_choices(arguments))


def _run_live(
    arguments: argparse.Namespace, options: dict[str, Any], formats: list[str], output: "_Output"
) -> int:
    """Only plain text can be shown as it comes. Other formats, and speakers, are written at the end."""
    from stapes.audio.pcm import read_pipe
    from stapes.cli.live import interrupt_ends_input, show_live

    is_plain = formats == ["text"] and not (options["spk"] or options["num_speakers"])
    with _load(arguments) as llm, interrupt_ends_input():
        answers = llm.streaming_generate(read_pipe(sys.stdin.buffer, arguments.rate), **options)
        transcript = show_live(answers, prints_text=is_plain or arguments.output_dir is not None)
    if not transcript.duration:
        raise StapesError("no audio came on standard input")
    for warning in max((warnings_for(transcript, name) for name in formats), key=len):
        _complain(f"warning: {warning}")
    if arguments.output_dir or not is_plain:
        output.write(0, transcript)
    return 0


class _Output:
    def __init__(self, listing: Listing, formats: list[str], folder: Path | None) -> None:
        self._suffixes = suffixes(formats)
        self._several = len(listing.sources) > 1
        self._stems = (
            None if folder is None else output_stems(listing.sources, folder, self._suffixes.values())
        )
        if folder is not None:
            prepare_folder(folder)
        elif len(self._suffixes) > 1:
            raise StapesError("several formats need --output-dir")
        elif self._several and formats[0] in ("srt", "vtt"):
            raise StapesError("subtitles for several recordings need --output-dir")

    def write(self, index: int, transcript: "Transcript") -> None:
        for name, suffix in self._suffixes.items():
            text = render(transcript, name, ["word"] if name == "verbose_json" else [])
            if self._stems is not None:
                write_atomically(Path(f"{self._stems[index]}{suffix}"), text)
                continue
            if self._several and name == "text":
                text = " ".join(text.splitlines()) + "\n"
            sys.stdout.buffer.write(text.encode())  # As UTF-8, whatever the locale.
            sys.stdout.flush()

    def skip(self) -> None:
        if self._several and self._stems is None:
            print(flush=True)  # Line n still belongs to recording n.


def _report_listing(listing: Listing) -> None:
    for complaint in listing.complaints:
        _complain(complaint)
    if listing.passed_over:
        _complain(listing.describe_passed_over())


def _complain(message: str) -> None:
    print(f"stapes: {message}", file=sys.stderr)
