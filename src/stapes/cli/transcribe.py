"""Print the text of audio or video files, one line for each."""

import argparse
import sys
from contextlib import closing

from stapes.cli.engine_flags import add_engine_flags, engine_choices
from stapes.errors import StapesError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a recording, or - for standard input")
    parser.add_argument("--language", help="the code of the spoken language, such as en (default: detect it)")
    parser.add_argument("--task", choices=["transcribe", "translate"], help="translate gives English")
    parser.add_argument("--prompt", help="text that precedes the audio, to guide spelling and style")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from stapes.cli.progress import Progress
    from stapes.llm import LLM

    if arguments.files.count("-") > 1 or ("-" in arguments.files and sys.stdin.isatty()):
        raise StapesError("- stands for one recording piped to standard input")
    sources = [sys.stdin.buffer if name == "-" else name for name in arguments.files]
    options = {"language": arguments.language, "task": arguments.task, "prompt": arguments.prompt}
    failed = False
    with (
        LLM(**engine_choices(arguments)) as llm,
        Progress(len(sources)) as progress,
        closing(llm.transcribe_each(sources, _on_progress=progress.hear, **options)) as results,
    ):
        for name, result in zip(arguments.files, results, strict=True):
            with progress.between_files():
                if isinstance(result, StapesError):
                    failed = True
                    print(f"stapes: {result}", file=sys.stderr)
                    if len(sources) > 1:
                        print(flush=True)  # Line n still belongs to file n.
                    continue
                for warning in result.warnings:
                    print(f"stapes: warning: {name}: {warning}", file=sys.stderr)
                print(" ".join(result.text.splitlines()), flush=True)
    return int(failed)
