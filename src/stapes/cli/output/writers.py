"""The flags that say which formats a command writes and where, and the writers that they lead to."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from stapes.audio.listing import Source
from stapes.cli.args import add_flags
from stapes.cli.output.files import IfExists, OutputFiles, format_of_file, names_a_file, paths_in_folder
from stapes.cli.parser import FlagParser
from stapes.errors import StapesError
from stapes.speech.formats import FORMATS, has_subtitles, render, warnings_for
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.transcript import Transcript

_Render = Callable[[Transcript, str], str]


def add_output_flags(parser: FlagParser) -> None:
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
    add_flags(parser.group("subtitles"), SubtitleOptions)


def _formats(text: str) -> list[str]:
    """Read the value of --format."""
    if text == "all":  # Speakers cost time, and verbose_json has them when they are asked for.
        return [name for name in FORMATS if name != "diarized_json"]
    names = ["text" if name == "txt" else name for name in text.split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FORMATS)} or all")
    return names


class Output:
    """What the output flags ask for. Their mistakes are refused here, before any work."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file, self._folder = _destination(arguments)
        self._if_exists = _if_exists(arguments)
        self.formats = list(dict.fromkeys(arguments.format or ["text"]))
        if self._file is not None:
            self.formats = [format_of_file(str(self._file), arguments.format)]
        self._subtitles = SubtitleOptions.parse(
            {name: getattr(arguments, name) for name in SubtitleOptions.model_fields}
        )
        self._subtitles.refuse_unless(has_subtitles(self.formats))

    def open(self, sources: list[Source]) -> "StdoutWriter | FileWriter":
        if self._file is not None:
            if len(sources) > 1:
                raise StapesError(f"-o {self._file} is one file, and {len(sources)} recordings need a folder")
            paths = [{self.formats[0]: self._file}]
        elif self._folder is not None:
            paths = paths_in_folder(sources, self._folder, self.formats)
        else:
            return StdoutWriter(sources, self.formats, self._render)
        return FileWriter(sources, paths, self._if_exists, self._render)

    def warnings(self, transcript: Transcript) -> list[str]:
        """A format can only add to a transcript's own warnings, so the longest list has them all."""
        return max((warnings_for(transcript, name) for name in self.formats), key=len)

    def _render(self, transcript: Transcript, name: str) -> str:
        options = self._subtitles.given() if has_subtitles([name]) else {}
        return render(transcript, name, ["word"] if name == "verbose_json" else [], **options)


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


def _if_exists(arguments: argparse.Namespace) -> IfExists:
    if arguments.overwrite:
        return "overwrite"
    return "skip" if arguments.skip_existing else "stop"


class StdoutWriter:
    """Writes transcripts to standard output."""

    def __init__(self, sources: list[Source], formats: list[str], render: _Render) -> None:
        self.sources, self._render = sources, render
        self._format, self._several = formats[0], len(sources) > 1
        if len(formats) > 1:
            raise StapesError("several formats need --output-dir")
        if self._several and self._format in ("srt", "vtt", "tsv"):
            raise StapesError("subtitles or tables for several recordings need --output-dir")

    def write(self, index: int, transcript: Transcript) -> None:
        text = self._render(transcript, self._format)
        if self._several and self._format == "text":
            text = " ".join(text.splitlines()) + "\n"
        sys.stdout.buffer.write(text.encode())  # As UTF-8, whatever the locale.
        sys.stdout.flush()

    def skip(self) -> None:
        if self._several:
            print(flush=True)  # Line n still belongs to recording n.


class FileWriter:
    """Writes transcripts to files. `sources` are the recordings that still have a file to write."""

    def __init__(
        self, sources: list[Source], paths: list[dict[str, Path]], if_exists: IfExists, render: _Render
    ) -> None:
        self._render = render
        self._files = OutputFiles([path for each in paths for path in each.values()], sources, if_exists)
        self.sources: list[Source] = []
        self._paths: list[dict[str, Path]] = []
        for source, by_format in zip(sources, paths, strict=True):
            if wanted := {name: path for name, path in by_format.items() if self._files.is_wanted(path)}:
                self.sources.append(source)
                self._paths.append(wanted)
        if skipped := len(sources) - len(self.sources):
            print_notice(f"skipping {skipped} of {len(sources)} recordings, whose files exist")

    def write(self, index: int, transcript: Transcript) -> None:
        """Write a recording's files. A format that cannot be written does not cost the others."""
        complaints = []
        for name, path in self._paths[index].items():
            try:
                self._files.write(path, self._render(transcript, name))
            except StapesError as error:
                complaints.append(str(error))
        if complaints:
            raise StapesError("; ".join(complaints))

    def skip(self) -> None:
        """A recording that failed gets no file."""


def print_notice(message: str) -> None:
    print(f"stapes: {message}", file=sys.stderr)
