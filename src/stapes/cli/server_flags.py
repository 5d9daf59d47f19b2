"""The flags for who may use the server, and within what limits."""

import argparse
import json
import os
import re
from contextlib import suppress

from stapes.errors import StartupError
from stapes.limits import LIMITS, flag_of, make_limits
from stapes.server.options import Cors, ServerOptions
from stapes.settings import size

_TLS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
_KEY_VARIABLES = ("STAPES_API_KEY", "VLLM_API_KEY")  # The first that is set counts.
_HOST = r"([a-z0-9_.*-]+|\[[0-9a-f:.]+])(:[0-9]+)?"


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def amount(text: str) -> float:
    return size(text) if text[-1:] in "kKmMgG" else float(text)


def names(text: str) -> list[str]:
    """A JSON list, as vLLM takes it, or names with commas between."""
    listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(text)
    return [name.strip() for name in listed if name.strip()]


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1; 0.0.0.0 opens it to the network")
    flag("--port", type=port, default=8000, help="default: 8000; 0 picks a free one")
    flag("--served-model-name", nargs="+", metavar="NAME", help="what requests call the model")
    flag("--language", help="of requests that name none, such as de or German (default: detect it)")
    flag("--root-path", default="", metavar="PATH", help="the prefix that a proxy takes off")

    flag = parser.add_argument_group("monitoring").add_argument
    switch = argparse.BooleanOptionalAction
    flag(
        "--profiler-config",
        metavar="JSON",
        help='such as {"profiler": "torch", "torch_profiler_dir": "traces"}',
    )
    flag("--enable-log-requests", action=switch, default=False, help="log each request's id, status and time")
    flag("--disable-log-stats", action=switch, help="do not log the throughput every ten seconds")

    flag = parser.add_argument_group("access").add_argument
    flag("--api-key", nargs="+", action="extend", metavar="KEY", help="or STAPES_API_KEY, or VLLM_API_KEY")
    flag("--allowed-media-domains", nargs="+", metavar="HOST", help="where audio_url may be fetched from")
    flag("--allowed-local-media-path", metavar="FOLDER", help="where file addresses may lead")
    flag(
        "--allowed-hosts",
        type=names,
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the names under which a proxy offers the server",
    )
    flag(
        "--allowed-origins",
        type=names,
        default=[],
        metavar="LIST",
        help="the web pages that may use the server, such as http://localhost:3000; default: only its own",
    )
    for part in ("methods", "headers"):
        flag(f"--allowed-{part}", type=names, default=["*"], metavar="LIST", help="for CORS; default: all")
    flag("--allow-credentials", action=switch, default=False, help="for CORS")
    flag("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    flag("--ssl-keyfile", metavar="FILE", help="its key, unless it holds that too")
    flag("--ssl-ca-certs", metavar="FILE", help="who may sign clients' certificates")
    flag(
        "--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="clients' certificates: none, optional, required"
    )
    flag("--ssl-ciphers", metavar="LIST")

    flag = parser.add_argument_group("limits", "numbers may end in K, M or G, or be inf").add_argument
    for name, limit in LIMITS.items():
        flag(
            flag_of(name),
            type=amount,
            metavar="N",
            help=f"{limit.metadata['meaning']} (default: {limit.default})",
        )


def server_options(arguments: argparse.Namespace) -> ServerOptions:
    tls = {name: value for name in _TLS if (value := getattr(arguments, name)) is not None}
    for name, value in tls.items():
        if value == "":  # Most likely an unset variable in a script, which must not turn off TLS.
            raise StartupError(f"{flag_of(name)} cannot be empty")
    if any(tls.values()) and "ssl_certfile" not in tls:
        raise StartupError(f"{flag_of(next(iter(tls)))} needs --ssl-certfile")
    cors = Cors(
        origins=[_origin(text) for text in arguments.allowed_origins],
        methods=arguments.allowed_methods,
        headers=arguments.allowed_headers,
        credentials=arguments.allow_credentials,
    )
    return ServerOptions(
        host=arguments.host,
        port=arguments.port,
        names=tuple(arguments.served_model_name or ()),
        language=arguments.language or None,
        root_path=arguments.root_path.rstrip("/"),
        keys=_keys(arguments.api_key),
        cors=cors if cors.origins else None,
        allowed_hosts=tuple(_host(text) for listed in arguments.allowed_hosts or () for text in listed),
        tls=tls,
        logs_requests=arguments.enable_log_requests,
        log_interval=_log_interval(),
        limits=make_limits(**{name: getattr(arguments, name) for name in LIMITS}),
    )


def _keys(flags: list[str] | None) -> tuple[str, ...]:
    source, given = "--api-key", flags or []
    if not flags and (variable := next((name for name in _KEY_VARIABLES if name in os.environ), None)):
        source, given = variable, [os.environ[variable]]
    keys = tuple(key.strip() for key in given)
    # Most likely an unset variable in a script, which must not leave the server open.
    if not all(keys):
        raise StartupError(f"{source} cannot be empty; give it a key, or remove it to serve without one")
    return keys


def _origin(text: str) -> str:
    """As a browser writes it, or it would never match."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", re.sub(r"(?<!/)/$", "", text.lower()))
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*@?#\s]*", origin):
        raise StartupError(
            f"--allowed-origins takes a scheme and a host, as in https://app.example.com:8443, not {text!r}"
        )
    return origin


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise StartupError(f"--allowed-hosts takes names like speech.example.com, not {text!r}")
    return text.lower()


def _log_interval() -> float:
    text = os.environ.get("VLLM_LOG_STATS_INTERVAL") or str(ServerOptions.log_interval)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise StartupError(f"VLLM_LOG_STATS_INTERVAL must be a number of seconds above 0, not {text!r}")
