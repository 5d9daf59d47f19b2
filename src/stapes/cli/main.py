"""The `stapes` command."""

import argparse
import logging
import os
import sys

from stapes import __version__
from stapes.cli import serve, transcribe
from stapes.errors import StapesError
from stapes.logs import log_to_stderr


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
    arguments = parser.parse_args(argv)

    log_to_stderr(logging.INFO)
    try:
        return int(arguments.run(arguments))
    except StapesError as error:
        print(f"stapes: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `stapes transcribe ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
