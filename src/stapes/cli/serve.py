"""Serve a model over an OpenAI-compatible HTTP API."""

import argparse
from pathlib import Path

from stapes.cli.engine_flags import add_engine_flags, engine_choices
from stapes.cli.server_flags import add_server_flags, server_options
from stapes.errors import StartupError
from stapes.limits import flag_of
from stapes.settings import make_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--seed", type=int, help="seeds the chat and completion requests that bring no seed")
    parser.add_argument("--config", type=Path, metavar="FILE", help="flags in YAML; those given here win")
    parser.epilog = (
        "Many more of vLLM's and FunASR's flags are accepted with a notice, or refused with the remedy."
    )
    add_server_flags(parser)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from stapes.server.run import run_server

    choices = engine_choices(arguments)
    positional = arguments.positional_model
    if positional is not None and choices.setdefault("model", positional) != positional:
        raise StartupError(f"two models were given: {positional} and {arguments.model}")
    for name in ("served_model_name", "api_key", "allowed_media_domains"):
        if "model" not in choices and len(getattr(arguments, name) or ()) > 1:
            raise StartupError(
                f"{flag_of(name)} took all the words after it; put the model first, or use --model"
            )
    run_server(make_settings(**choices), server_options(arguments))
    return 0
