"""What the routes work with."""

from dataclasses import dataclass

from stapes.audio.pool import DecoderPool
from stapes.budget import Budget
from stapes.checks import shown
from stapes.generation.generator import Generator
from stapes.limits import RequestLimits
from stapes.server.errors import UnknownModelError
from stapes.server.live.lobby import Lobby
from stapes.speech.pipeline import Transcriber

# Clients written for OpenAI and for FunASR send these whatever the server runs.
_ALIASES = ("whisper-1", "fun-asr-nano")


@dataclass(frozen=True)
class Service:
    model: str  # the hub name or folder
    names: tuple[str, ...]  # what requests may call it
    transcriber: Transcriber
    generator: Generator
    decoders: DecoderPool
    budget: Budget
    lobby: Lobby
    can_profile: bool

    @property
    def limits(self) -> RequestLimits:
        return self.budget.limits

    def check_name(self, name: str | None) -> None:
        if name not in (None, *self.names, *_ALIASES):
            raise UnknownModelError(
                f"the model {shown(name)} is not served here; this server runs {self.names[0]!r}"
            )
