"""`stapes transcribe`: recordings in, and transcripts out to standard output or to files."""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stapes.audio.listing import STANDARD_INPUT, Listing, Source, list_sources
from stapes.cli.args import (
    add_engine_flags,
    add_field_flag,
    add_transcription_flags,
    engine_args,
    transcription_args,
)
from stapes.cli.outputs import IfExists, OutputFiles, format_of_file, names_a_file, paths_in_folder
from stapes.cli.parser import FlagParser
from stapes.errors import StapesError
from stapes.speech.formats import FORMATS, render, warnings_for
from stapes.speech.live.options import LiveFields, make_live_options
from stapes.speech.options import make_options
from stapes.utils.heap import collecting_rarely

if TYPE_CHECKING:
    from stapes.llm import LLM
    from stapes.speech.transcript import Transcript


def add_arguments(parser: FlagParser) -> None:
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
    place = parser.exclusive_group()
    place("-o", "--output", metavar="PATH", help="a folder, or for one recording a file such as talk.srt")
    place("--output-dir", type=Path, metavar="FOLDER", help="write a file per recording and format")
    existing = parser.exclusive_group()
    existing("--overwrite", action="store_true", help="replace output files that exist (default: stop)")
    existing("--skip-existing", action="store_true", help="keep them, and write only those that are missing")
    live = parser.group("live audio")
    live("--live", action="store_true", help="with -, give text while the audio is still coming")
    live("--rate", type=int, metavar="HZ", help="of 16-bit mono samples without a header (default: 16000)")
    add_field_flag(live, "chunk_ms", LiveFields.model_fields["chunk_ms"])
    add_transcription_flags(parser)
    add_engine_flags(parser)


def _formats(text: str) -> list[str]:
    """Read the value of --format."""
    if text == "all":  # Speakers cost time, and verbose_json has them when they are asked for.
        return [name for name in FORMATS if name != "diarized_json"]
    names = ["text" if name == "txt" else name for name in text.split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FORMATS)} or all")
    return names


def run(arguments: argparse.Namespace) -> int:
    from stapes.cli.progress import Progress

    options = transcription_args(arguments)
    file, folder = _destination(arguments)
    formats = list(dict.fromkeys(arguments.format or ["text"]))
    if file is not None:
        formats = [format_of_file(str(file), arguments.format)]
    if "diarized_json" in formats and arguments.channels != "separate":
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
    output = _open_output(listing.sources, file, folder, formats, _if_exists(arguments))

    failed = bool(listing.errors)
    if not (sources := output.sources):
        return 1 if failed else 0
    if arguments.live:
        return _run_live(arguments, options, formats, output)
    inputs = [sys.stdin.buffer if source.path == STANDARD_INPUT else source.path for source in sources]
    with (
        _load(arguments) as llm,
        Progress(len(sources)) as progress,
        closing(llm.transcribe_each(inputs, _on_progress=progress.advance, **options)) as results,
    ):
        for index, result in enumerate(results):
            with progress.between_files():
                try:
                    if isinstance(result, StapesError):
                        raise result
                    for warning in _warnings(result, formats):
                        _print_notice(f"warning: {sources[index].path}: {warning}")
                    output.write(index, result)
                except StapesError as error:
                    failed = True
                    _print_notice(str(error))
                    output.skip()
    return 1 if failed else 0


def _destination(arguments: argparse.Namespace) -> tuple[Path | None, Path | None]:
    """The one file to write, or else the folder. Standard output is neither."""
    if arguments.output_dir is not None:
        return None, arguments.output_dir
    if arguments.output in (None, "-"):
        if arguments.overwrite or arguments.skip_existing:
            raise StapesError("--overwrite and --skip-existing need -o, with a file or a folder")
        return None, None
    if names_a_file(arguments.output):
        return Path(arguments.output), None
    return None, Path(arguments.output)


def _open_output(
    sources: list[Source], file: Path | None, folder: Path | None, formats: list[str], if_exists: IfExists
) -> "_StdoutWriter | _FileWriter":
    if file is not None:
        if len(sources) > 1:
            raise StapesError(f"-o {file} is one file, and {len(sources)} recordings need a folder")
        return _FileWriter(sources, [{formats[0]: file}], if_exists)
    if folder is not None:
        return _FileWriter(sources, paths_in_folder(sources, folder, formats), if_exists)
    return _StdoutWriter(sources, formats)


def _if_exists(arguments: argparse.Namespace) -> IfExists:
    if arguments.overwrite:
        return "overwrite"
    return "skip" if arguments.skip_existing else "stop"


@collecting_rarely()
def _load(arguments: argparse.Namespace) -> "LLM":
    from stapes.llm import LLM

    return LLM(**engine_args(arguments))


def _run_live(
    arguments: argparse.Namespace,
    options: dict[str, Any],
    formats: list[str],
    output: "_StdoutWriter | _FileWriter",
) -> int:
    """Transcribe standard input as it comes.

    Only plain text can be shown at once. Other formats, and speakers, are written at the end.
    """
    from stapes.cli.live import interrupt_ends_input, live_answers, show_live

    is_plain = formats == ["text"] and not (options["spk"] or options["num_speakers"])
    is_saved = isinstance(output, _FileWriter)
    with _load(arguments) as llm, interrupt_ends_input():
        answers = live_answers(llm, arguments.rate, options)
        transcript = show_live(answers, prints_text=is_plain or is_saved)
    if not transcript.duration:
        raise StapesError("no audio came on standard input")
    for warning in _warnings(transcript, formats):
        _print_notice(f"warning: {warning}")
    if is_saved or not is_plain:
        output.write(0, transcript)
    return 0


class _StdoutWriter:
    """Writes transcripts to standard output."""

    def __init__(self, sources: list[Source], formats: list[str]) -> None:
        self.sources = sources
        self._format, self._several = formats[0], len(sources) > 1
        if len(formats) > 1:
            raise StapesError("several formats need --output-dir")
        if self._several and self._format in ("srt", "vtt"):
            raise StapesError("subtitles for several recordings need --output-dir")

    def write(self, index: int, transcript: "Transcript") -> None:
        text = _render(transcript, self._format)
        if self._several and self._format == "text":
            text = " ".join(text.splitlines()) + "\n"
        sys.stdout.buffer.write(text.encode())  # As UTF-8, whatever the locale.
        sys.stdout.flush()

    def skip(self) -> None:
        if self._several:
            print(flush=True)  # Line n still belongs to recording n.


class _FileWriter:
    """Writes transcripts to files. `sources` are the recordings that still have a file to write."""

    def __init__(self, sources: list[Source], paths: list[dict[str, Path]], if_exists: IfExists) -> None:
        self._files = OutputFiles([path for each in paths for path in each.values()], sources, if_exists)
        self.sources: list[Source] = []
        self._paths: list[dict[str, Path]] = []
        for source, by_format in zip(sources, paths, strict=True):
            if wanted := {name: path for name, path in by_format.items() if self._files.is_wanted(path)}:
                self.sources.append(source)
                self._paths.append(wanted)
        if skipped := len(sources) - len(self.sources):
            _print_notice(f"skipping {skipped} of {len(sources)} recordings, whose files exist")

    def write(self, index: int, transcript: "Transcript") -> None:
        """Write a recording's files. A format that cannot be written does not cost the others."""
        complaints = []
        for name, path in self._paths[index].items():
            try:
                self._files.write(path, _render(transcript, name))
            except StapesError as error:
                complaints.append(str(error))
        if complaints:
            raise StapesError("; ".join(complaints))

    def skip(self) -> None:
        """A recording that failed gets no file."""


def _render(transcript: "Transcript", name: str) -> str:
    return render(transcript, name, ["word"] if name == "verbose_json" else [])


def _warnings(transcript: "Transcript", formats: list[str]) -> list[str]:
    """A format can only add to a transcript's own warnings, so the longest list has them all."""
    return max((warnings_for(transcript, name) for name in formats), key=len)


def _report_listing(listing: Listing) -> None:
    for complaint in listing.errors:
        _print_notice(complaint)
    if listing.skipped:
        _print_notice(listing.describe_skipped())


def _print_notice(message: str) -> None:
    print(f"stapes: {message}", file=sys.stderr)
