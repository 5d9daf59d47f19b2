"""`stapes serve`, and the same flags as an application for Ray Serve."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stapes.cli.args import add_engine_flags, add_flags, add_ray_flags, engine_args
from stapes.cli.parser import FlagParser
from stapes.config.engine import DEFAULT_GPU_SHARE, EngineSettings
from stapes.config.engine_args import ModelArgs, ServingArgs, make_settings
from stapes.config.limits import LIMITS, flag_of
from stapes.config.server import ServerOptions
from stapes.config.server_args import AccessArgs, LimitArgs, ServerArgs, TlsArgs, WebArgs, make_server_options
from stapes.engine.launch import end_spare_process
from stapes.errors import StartupError

if TYPE_CHECKING:
    from stapes.cluster.serve import Scaling

_SCALING = ("cpus_per_worker", "min_workers", "max_workers")


def add_arguments(parser: FlagParser) -> None:
    model = ModelArgs.model_fields["model"]
    about_model = f"{model.description} (default: {model.default})"
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=about_model)
    parser.add_argument("--config", type=Path, metavar="FILE", help="flags in YAML; those given here win")
    parser.epilog = (
        "Many more of vLLM's and FunASR's flags are accepted with a notice, or refused\nwith the remedy."
    )
    add_flags(flag := parser.group("server"), WebArgs)
    add_flags(flag, ServingArgs)
    add_flags(parser.group("access"), AccessArgs)
    add_flags(parser.group("HTTPS"), TlsArgs)
    add_flags(parser.group("limits", "numbers may end in K, M or G, or be inf"), LimitArgs)
    add_engine_flags(parser)
    flag = parser.group("Ray")
    add_ray_flags(flag)
    flag("--min-workers", type=int, metavar="N", help="default: 1")
    flag("--ray", action=argparse.BooleanOptionalAction, help="run on Ray Serve; --ray-address implies it")


def run(arguments: argparse.Namespace) -> int:
    settings, options = _settings(arguments), _server_options(arguments)
    if arguments.ray or arguments.ray_address:
        end_spare_process()  # Ray starts the engines.
        from stapes.cluster.serve import run_on_ray

        run_on_ray(settings, options, _scaling(arguments), arguments.ray_address)
        return 0
    for name in _SCALING:
        if getattr(arguments, name) is not None:
            raise StartupError(f"{flag_of(name)} needs --ray; on one machine, use --data-parallel-size")
    from stapes.server.launcher import run_server

    run_server(settings, options)
    return 0


def ray_app(flags: dict[str, Any]) -> Any:
    """The application for a Ray Serve config, whose `args` are the flags of `stapes serve`."""
    from stapes.cluster.serve import application
    from stapes.cluster.workers import check_settings

    parser = FlagParser(prog="stapes.ray_app", exit_on_error=False)
    add_arguments(parser)
    arguments = parser.parse_config(flags, "args")
    for name in flags:
        if name.replace("-", "_").startswith(("host", "port", "root_path", "ssl_", "ray")):
            raise StartupError(f"{name} belongs in the config's http_options, or is Ray's own business")
    check_settings(settings := _settings(arguments))
    return application(settings, _server_options(arguments), _scaling(arguments))


def _scaling(arguments: argparse.Namespace) -> "Scaling":
    from stapes.cluster.serve import Scaling

    scaling = Scaling(**{name: value for name in _SCALING if (value := getattr(arguments, name)) is not None})
    if not 0 <= scaling.min_workers <= (scaling.max_workers or scaling.min_workers):
        raise StartupError(f"--min-workers must be from 0 to --max-workers, not {scaling.min_workers}")
    return scaling


def _server_options(arguments: argparse.Namespace) -> ServerOptions:
    args = {name: getattr(arguments, name) for name in (*ServerArgs.model_fields, *LIMITS)}
    # Each word after the flag may list several hosts.
    args["allowed_hosts"] = [host for hosts in arguments.allowed_hosts or () for host in hosts]
    return make_server_options(**args)


def _settings(arguments: argparse.Namespace) -> EngineSettings:
    args = engine_args(arguments)
    positional = arguments.positional_model
    if positional is not None and args.setdefault("model", positional) != positional:
        # The loose word is not shown, as it may be a key that has lost its flag.
        raise StartupError(f"two models were given: {arguments.model}, and a word that follows no flag")
    for name in ("served_model_name", "extra_models", "api_key", "allowed_media_domains", "allowed_hosts"):
        if "model" not in args and len(getattr(arguments, name) or ()) > 1:
            raise StartupError(
                f"{flag_of(name)} took all the words after it; put the model first, or use --model"
            )
    settings = make_settings(**args)
    # Each engine would otherwise fill the GPU with its cache.
    engines = min(1 + len(arguments.extra_models or ()), arguments.max_loaded_models or math.inf)
    if engines > 1 and settings.may_use_gpu:
        share = (settings.gpu_memory_utilization or DEFAULT_GPU_SHARE) / engines
        settings = replace(settings, gpu_memory_utilization=share)
    return settings
