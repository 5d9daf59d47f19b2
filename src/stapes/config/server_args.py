"""The web process's arguments, which are flags of `stapes serve`. They yield a `ServerOptions`."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, create_model

from stapes.config.env import API_KEY_VARIABLES, limit_from_env, log_interval_from_env
from stapes.config.limits import LIMITS, RequestLimits, flag_of
from stapes.config.server import Cors, ServerOptions
from stapes.config.validation import Schema
from stapes.errors import InvalidRequestError, StartupError

_HOST = r"([a-z0-9_.*-]+|\[[0-9a-f:.]+])(:[0-9]+)?"  # a name, a wildcard or an address, with any port
_LIMITS_THAT_MAY_BE_ZERO = (
    "step_timeout",
    "shutdown_timeout",
    "max_num_queued_reqs",
    "max_live_sessions",
    "max_jobs",
)


def _origin(text: str) -> str:
    """Write an origin as a browser does, or it would never match: no default port, no final slash."""
    origin = re.sub(r"(?<!/)/$", "", text.lower())
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*@?#\s]*", origin):
        raise StartupError(
            f"--allowed-origins takes a scheme and a host, as in https://app.example.com:8443, not {text!r}"
        )
    return origin


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise StartupError(f"--allowed-hosts takes names like speech.example.com, not {text!r}")
    return text.lower()


def _not_empty(text: str, info: ValidationInfo) -> str:
    if not text:  # Most likely an unset variable in a script, which must not turn off TLS.
        raise StartupError(f"{flag_of(str(info.field_name))} cannot be empty")
    return text


def _positive(value: float, info: ValidationInfo) -> float:
    if not (value > 0 or (value == 0 and info.field_name in _LIMITS_THAT_MAY_BE_ZERO)):
        raise StartupError(f"{flag_of(str(info.field_name))} must be above 0, not {value:g}")
    return value


_NotEmpty = Annotated[str, AfterValidator(_not_empty)]
_Limit = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_positive)]


class WebArgs(Schema):
    """Where the server listens, and how it presents the model."""

    host: str = Field(ServerOptions.host, description="0.0.0.0 opens the server to the network")
    port: int = Field(ServerOptions.port, description="0 picks a free one")
    served_model_name: list[str] = Field([], description="what requests call the model")
    extra_models: list[_NotEmpty] = Field(
        [], description="further models, which load when a request names them"
    )
    data_dir: _NotEmpty | None = Field(
        None, description="where jobs are kept (default: ~/.local/share/stapes)"
    )
    wyoming_port: int | None = Field(None, description="also serve Home Assistant on this port, without keys")
    language: str = Field(
        "", description="of requests that name none, such as de or German (default: detect it)"
    )
    root_path: str = Field("", description="the prefix that a proxy takes off")
    enable_log_requests: bool = Field(False, description="log each request's id, status and time")


class AccessArgs(Schema):
    """Who may use the server."""

    api_key: list[str] = Field(
        [],
        repr=False,
        description=f"the keys that clients must send; or set {' or '.join(API_KEY_VARIABLES)}",
    )
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] = Field(
        [], description="the names under which a proxy offers the server"
    )
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(
        [],
        description="the web pages that may use the server, such as http://localhost:3000 "
        "(default: only its own)",
    )
    allowed_methods: list[str] = Field(["*"], description="for CORS (default: all)")
    allowed_headers: list[str] = Field(["*"], description="for CORS (default: all)")
    allow_credentials: bool = Field(False, description="for CORS")


class TlsArgs(Schema):
    """HTTPS, under uvicorn's names, which are vLLM's too."""

    ssl_certfile: _NotEmpty | None = Field(None, description="serve HTTPS with this certificate")
    ssl_keyfile: _NotEmpty | None = Field(None, description="its key, unless it holds that too")
    ssl_ca_certs: _NotEmpty | None = Field(None, description="who may sign clients' certificates")
    ssl_cert_reqs: Literal[0, 1, 2] | None = Field(
        None, description="clients' certificates: none, optional, required"
    )
    ssl_ciphers: _NotEmpty | None = Field(None, description="the ciphers to allow, in OpenSSL's format")


# The limits are declared once, in `RequestLimits`, which the audio workers read without pydantic.
_LIMIT_FIELDS: dict[str, Any] = {
    name: (_Limit, Field(limit.default, description=limit.metadata["meaning"]))
    for name, limit in LIMITS.items()
}
LimitArgs = create_model("LimitArgs", __base__=Schema, **_LIMIT_FIELDS)


class ServerArgs(TlsArgs, AccessArgs, WebArgs):
    """All of the web process's arguments, but for the limits."""

    def to_options(self, limits: RequestLimits) -> ServerOptions:
        tls = self.given(TlsArgs)
        if any(tls.values()) and "ssl_certfile" not in tls:
            raise StartupError(f"{flag_of(next(iter(tls)))} needs --ssl-certfile")
        if self.extra_models and limits.max_loaded_models < 2:
            raise StartupError("--max-loaded-models must be 2 or more, since the first model stays loaded")
        cors = Cors(
            origins=self.allowed_origins,
            methods=self.allowed_methods,
            headers=self.allowed_headers,
            credentials=self.allow_credentials,
        )
        return ServerOptions(
            host=self.host,
            port=self.port,
            names=tuple(self.served_model_name),
            extra_models=tuple(self.extra_models),
            data_dir=self.data_dir,
            wyoming_port=self.wyoming_port,
            language=self.language or None,
            root_path=self.root_path.rstrip("/"),
            keys=self._api_keys(),
            cors=cors if cors.origins else None,
            allowed_hosts=tuple(self.allowed_hosts),
            tls=tls,
            logs_requests=self.enable_log_requests,
            log_interval=log_interval_from_env(ServerOptions.log_interval),
            limits=limits,
        )

    def _api_keys(self) -> tuple[str, ...]:
        source, given = "--api-key", self.api_key
        variable = next((name for name in API_KEY_VARIABLES if name in os.environ), None)
        if variable and not given:
            source, given = variable, [os.environ[variable]]
        keys = tuple(key.strip() for key in given)
        # Most likely an unset variable in a script, which must not leave the server open.
        if not all(keys):
            raise StartupError(f"{source} cannot be empty; give it a key, or remove it to serve without one")
        return keys


def make_server_options(**args: Any) -> ServerOptions:
    """Check the web process's arguments, limits included. None stands for the default."""
    flags = {name: args.pop(name, None) for name in LIMITS}
    limits = {name: limit_from_env(name) if value is None else value for name, value in flags.items()}
    try:
        return ServerArgs.parse(args).to_options(RequestLimits(**LimitArgs.parse(limits).given()))
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
