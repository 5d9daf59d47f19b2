"""What the harness needs to know about an engine."""

from dataclasses import dataclass, field
from typing import Protocol

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    command: list[str]  # the harness appends `--port N`
    settings: str  # precision, threads and batching, in words for the report
    variables: dict[str, str] = field(default_factory=dict)
    replicas: int = 1  # model instances that each need a warm-up request
    fields: dict[str, str] = field(default_factory=dict)  # sent with every request
    gives_text: bool = True


class Engine(Protocol):
    name: str
    is_peer: bool

    def prepare(self) -> None:
        """Install the engine and convert the model, unless that is already done."""

    def launch(self, clients: int) -> Launch:
        """The engine's best settings for this many concurrent clients."""
