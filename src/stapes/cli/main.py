"""The `stapes` command."""

import argparse
import logging
import os
import re
import sys

from stapes import __version__
from stapes.cli import serve, transcribe
from stapes.errors import StapesError
from stapes.logs import log_to_stderr


def _with_dashes(words: list[str]) -> list[str]:
    """vLLM takes underscores in the names of flags too."""
    end = words.index("--") if "--" in words else len(words)
    dashed = [
        re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), word) for word in words[:end]
    ]
    return dashed + words[end:]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="stapes", description="Fast speech recognition.")
    parser.add_argument("--version", action="version", version=f"stapes {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("serve", serve), ("transcribe", transcribe)):
        # An abbreviation that works today could become ambiguous with the next flag.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(_with_dashes(sys.argv[1:] if argv is None else argv))

    log_to_stderr(logging.INFO)
    try:
        return int(arguments.run(arguments))
    except StapesError as error:
        print(f"stapes: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        # Without waiting for threads that are loading a model or reading standard input.
        sys.stdout.flush()
        os._exit(130)
    except BrokenPipeError:  # As in `stapes transcribe ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
