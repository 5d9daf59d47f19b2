"""What the routes work with."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from stapes.audio.pool import DecoderPool
from stapes.budget import Budget
from stapes.checks import shown
from stapes.engine.replicas import Replicas
from stapes.generation.generator import Generator
from stapes.limits import RequestLimits
from stapes.models.family import Family
from stapes.resources import usable_cores
from stapes.server.errors import UnknownModelError
from stapes.server.live.lobby import Lobby
from stapes.server.options import ServerOptions
from stapes.settings import EngineSettings
from stapes.speech.pipeline import Transcriber

# Clients written for OpenAI and for FunASR send these whatever the server runs.
_ALIASES = ("whisper-1", "fun-asr-nano")
_FEWEST_DECODERS, _MOST_DECODERS = 2, 16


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


@asynccontextmanager
async def open_service(
    engine: Replicas, family: Family, settings: EngineSettings, options: ServerOptions
) -> AsyncIterator[Service]:
    """The caller waits for the engine to start. This closes it."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        # A decoder keeps up with many cores of the engine, but a GPU needs several.
        wanted = usable_cores() // (2 if settings.may_use_gpu else 16)
        decoders = DecoderPool(min(max(wanted, _FEWEST_DECODERS), _MOST_DECODERS), limits=options.limits)
        stack.push_async_callback(decoders.close)
        service = Service(
            settings.model,
            options.names or (settings.model,),
            Transcriber(engine, family),
            Generator(engine, family, settings, options.limits, decoders.decode),
            decoders,
            Budget(options.limits),
            Lobby(options.limits),
            settings.profiler_config is not None,
        )
        await decoders.start()
        yield service
