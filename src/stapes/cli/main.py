"""The `stapes` command."""

import argparse
import atexit
import gc
import logging
import os
import sys
from contextlib import nullcontext
from importlib import import_module

from stapes.cli.parser import FlagParser
from stapes.engine.launch import spare_process
from stapes.errors import StapesError, suggestion
from stapes.utils.logs import log_to_stderr
from stapes.utils.version import __version__

# Each command's module, which has `add_arguments` and `run`, and its summary. Only the command that runs is
# imported, so that none waits for the libraries of another.
_COMMANDS = {
    "serve": ("serve", "Serve a model over an OpenAI-compatible HTTP API."),
    "transcribe": ("transcribe", "Transcribe audio or video files, to standard output or to files."),
    "render": ("render", "Turn a saved verbose_json into subtitles or any other format, without a model."),
    "batch": (
        "batch",
        "Transcribe a folder or a manifest into JSON Lines or Parquet. Run it again to resume.",
    ),
    "bench serve": ("bench", "Measure the speed and the error rate of any OpenAI-compatible speech server."),
    "collect-env": ("collect_env", "Print what a bug report needs to say about this installation."),
}
# As a shell reports a process that SIGINT or SIGPIPE has ended.
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


def _parse(words: list[str]) -> argparse.Namespace:
    for name, (module_name, summary) in _COMMANDS.items():
        length = len(name.split())
        if words[:length] == name.split():
            module = import_module(f"stapes.cli.{module_name}")
            # An abbreviation that works today could become ambiguous with the next flag.
            command = FlagParser(prog=f"stapes {name}", description=summary, allow_abbrev=False)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            return command.parse_command_line(words[length:])
    parser = FlagParser(
        prog="stapes",
        usage="stapes COMMAND ...",
        description="Fast speech recognition.",
        epilog="commands:\n"
        + "\n".join(f"  {name:<13}{summary}" for name, (_, summary) in _COMMANDS.items()),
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
    """Run a command, and return its exit status."""
    atexit.register(gc.freeze)  # The last collections would spend half a second on PyTorch's objects.
    # Once NumPy is imported, its threads would spin for a tenth of a second each, in every process.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        words = sys.argv[1:] if argv is None else argv
        log_to_stderr(_log_level())
        with spare_process() if words[:1] == ["serve"] and "--help" not in words else nullcontext():
            arguments = _parse(words)
            return int(arguments.run(arguments))
    except StapesError as error:
        print(f"stapes: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        # Without waiting for threads that are loading a model or reading standard input.
        sys.stdout.flush()
        os._exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:  # As in `stapes transcribe ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
