"""The `stapes` command."""

import argparse
import atexit
import gc
import logging
import os
import sys
from typing import NoReturn

from stapes import __version__
from stapes.cli import batch, bench, collect_env, serve, transcribe
from stapes.cli.config_file import Words
from stapes.errors import StapesError, suggestion
from stapes.utils.logs import log_to_stderr

_COMMANDS = {
    "serve": serve,
    "transcribe": transcribe,
    "batch": batch,
    "bench serve": bench,
    "collect-env": collect_env,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which for most commands fills the screen."""
        self.exit(2, f"{self.prog}: error: {message}\nSee {self.prog} --help\n")


def _parse(words: list[str]) -> argparse.Namespace:
    for name, module in _COMMANDS.items():
        if words[: len(name.split())] == name.split():
            # An abbreviation that works today could become ambiguous with the next flag.
            command = _Parser(prog=f"stapes {name}", description=module.__doc__, allow_abbrev=False)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            return Words(command).parse(words[len(name.split()) :])
    parser = _Parser(
        prog="stapes",
        usage="stapes COMMAND ...",
        description="Fast speech recognition.",
        epilog="commands:\n"
        + "\n".join(f"  {name:<13}{module.__doc__}" for name, module in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stapes {__version__}")
    parser.parse_known_args(words)
    parser.error(f"the commands are {', '.join(_COMMANDS)}{suggestion(' '.join(words[:1]), _COMMANDS)}")


def _log_level() -> int:
    name = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if (level := logging.getLevelNamesMapping().get(name)) is None:
        raise StapesError(f"VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {name!r}")
    return level


def main(argv: list[str] | None = None) -> int:
    atexit.register(gc.freeze)  # The last collections would spend half a second on PyTorch's objects.
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        log_to_stderr(_log_level())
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
