"""What the user chose for the web process."""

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
    names: tuple[str, ...] = ()
    language: str | None = None  # of the requests that name none
    root_path: str = ""
    keys: tuple[str, ...] = field(default=(), repr=False)
    cors: Cors | None = None
    allowed_hosts: tuple[str, ...] = ()
    tls: dict[str, str | int] = field(default_factory=dict)  # under uvicorn's names, which are vLLM's too
    logs_requests: bool = False
    log_interval: float = 10
    limits: RequestLimits = field(default_factory=RequestLimits)

    def url(self, host: str, port: int) -> str:
        return (
            f"{'https' if any(self.tls.values()) else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        )
