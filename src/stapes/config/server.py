"""The web process's settings, as plain data. `server_args` checks and describes what a user gives."""

from dataclasses import dataclass, field

from stapes.config.limits import RequestLimits


@dataclass(frozen=True, kw_only=True)
class Cors:
    origins: list[str]
    methods: list[str]
    headers: list[str]
    credentials: bool


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    names: tuple[str, ...] = ()  # what requests may call the model
    extra_models: tuple[str, ...] = ()
    data_dir: str | None = None
    wyoming_port: int | None = None
    language: str | None = None  # of the requests that name none
    root_path: str = ""
    keys: tuple[str, ...] = field(default=(), repr=False)
    cors: Cors | None = None
    allowed_hosts: tuple[str, ...] = ()
    tls: dict[str, str | int] = field(default_factory=dict)  # under uvicorn's names, which are vLLM's too
    logs_requests: bool = False
    log_interval: float = 10  # seconds between two lines of statistics
    limits: RequestLimits = field(default_factory=RequestLimits)

    def url(self, host: str, port: int) -> str:
        """The address under which the server is reached on a bound host and port."""
        scheme = "https" if any(self.tls.values()) else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
