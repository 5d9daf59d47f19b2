"""The `stapes` command."""

import argparse
import atexit
import gc
import logging
import os
import sys
from contextlib import nullcontext
from importlib import import_module

from stapes.cli.commands import COMMANDS, FIRST_EXAMPLES, introduction
from stapes.cli.parser import FlagParser
from stapes.engine.launch import spare_process
from stapes.errors import MEMORY_REMEDY, StapesError, suggestion
from stapes.utils.logs import log_to_stderr
from stapes.utils.version import __version__

# As a shell reports a process that SIGINT or SIGPIPE has ended.
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


def _parse(words: list[str]) -> argparse.Namespace:
    for name, command in COMMANDS.items():
        length = len(name.split())
        if words[:length] == name.split():
            module = import_module(f"stapes.cli.{command.module}")
            parser = FlagParser(
                prog=f"stapes {name}",
                usage=f"stapes {name} {command.usage}".strip(),
                description=introduction(command.summary, command.examples),
                common=command.common,
                # An abbreviation that works today could become ambiguous with the next flag.
                allow_abbrev=False,
            )
            module.add_arguments(parser)
            parser.set_defaults(run=module.run)
            return parser.parse_command_line(words[length:])
    listed = "\n".join(f"  {name:<13}{command.summary}" for name, command in COMMANDS.items())
    parser = FlagParser(
        prog="stapes",
        usage="stapes COMMAND ...",
        description=f"{introduction('Fast speech recognition.', FIRST_EXAMPLES)}\n\ncommands:\n{listed}",
    )
    parser.add_argument("--version", action="version", version=f"stapes {__version__}")
    parser.parse_known_args(words)
    parser.error(f"the commands are {', '.join(COMMANDS)}{suggestion(' '.join(words[:1]), COMMANDS)}")


def _log_level() -> int:
    name = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if (level := logging.getLevelNamesMapping().get(name)) is None:
        raise StapesError(f"VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {name!r}")
    return level


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    atexit.register(gc.freeze)  # The last collections would spend half a second on PyTorch's objects.
    # Once NumPy is imported, its threads would spin for a tenth of a second each, in every process.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        words = sys.argv[1:] if argv is None else argv
        log_to_stderr(_log_level())
        has_engine_process = words[:1] in (["serve"], ["batch"]) and not {"-h", "--help"} & set(words)
        with spare_process() if has_engine_process else nullcontext():
            arguments = _parse(words)
            return int(arguments.run(arguments))
    except StapesError as error:
        print(f"stapes: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print(f"stapes: there is too little memory; {MEMORY_REMEDY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        # Without waiting for threads that are loading a model or reading standard input.
        sys.stdout.flush()
        os._exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:  # As in `stapes transcribe ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
