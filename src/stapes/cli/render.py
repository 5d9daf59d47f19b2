"""`stapes render`: a saved verbose_json in any other format, without a model."""

import argparse
import sys
from pathlib import Path

from stapes.audio.listing import STANDARD_INPUT, Source
from stapes.cli.args import add_field_flag
from stapes.cli.output.writers import Output, add_output_flags, print_notice
from stapes.cli.parser import FlagParser
from stapes.errors import StapesError
from stapes.speech.options import TranscriptionFields, TranscriptionOptions, make_options
from stapes.speech.saved import read_verbose_json
from stapes.speech.terms.replacements import Corrections, corrected
from stapes.speech.transcript import Transcript, speaker_label, with_speaker_names
from stapes.utils.files import path_advice

_EDITS = ("speaker_names", "replacements")


def add_arguments(parser: FlagParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a verbose_json, or - for standard input")
    add_output_flags(parser)
    for name in _EDITS:
        add_field_flag(parser.add_argument, name, TranscriptionFields.model_fields[name])


def run(arguments: argparse.Namespace) -> int:
    output, edits = Output(arguments), make_options(**{name: getattr(arguments, name) for name in _EDITS})
    writer = output.open([Source(path, _output_name(path)) for path in dict.fromkeys(arguments.files)])
    failed = False
    for index, source in enumerate(writer.sources):
        try:
            transcript = _edited(_read(source.path), edits)
            for warning in output.warnings(transcript):
                print_notice(f"warning: {source.path}: {warning}")
            writer.write(index, transcript)
        except StapesError as error:
            failed = True
            print_notice(f"{source.path}: {error}")
            writer.skip()
    return 1 if failed else 0


def _edited(transcript: Transcript, edits: TranscriptionOptions) -> Transcript:
    if edits.speaker_names and not all(map(speaker_label, transcript.segments)):
        raise StapesError("it has no speakers to name; transcribe it with --speakers")
    return corrected(with_speaker_names(transcript, edits.speaker_names), Corrections(edits.replacements))


def _output_name(path: str) -> Path:
    """talk.verbose.json gives talk.srt, as talk.json does."""
    name = Path(path).name.replace(".verbose.json", ".json")
    return Path("stdin" if path == STANDARD_INPUT or name in ("", "..") else name)


def _read(path: str) -> Transcript:
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        advice = path_advice(path) if isinstance(error, FileNotFoundError) else ""
        raise StapesError(f"it cannot be read: {error.strerror}{advice}") from None
    return read_verbose_json(data)
