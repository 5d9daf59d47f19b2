"""What the routes work with."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from stapes.audio.pool import DecoderPool
from stapes.budget import Budget
from stapes.engine.replicas import Replicas
from stapes.errors import InvalidRequestError, StartupError
from stapes.generation.generator import Generator
from stapes.limits import RequestLimits
from stapes.models.family import Family
from stapes.resources import usable_cores
from stapes.server.live.lobby import Lobby
from stapes.server.model_names import ModelNames
from stapes.server.options import ServerOptions
from stapes.settings import EngineSettings
from stapes.speech.options import make_options
from stapes.speech.pipeline import Transcriber

_FEWEST_DECODERS, _MOST_DECODERS = 2, 16


@dataclass(frozen=True)
class Service:
    model: str  # the hub name or folder
    names: ModelNames
    language: str | None  # of the requests that name none
    transcriber: Transcriber
    generator: Generator
    decoders: DecoderPool
    budget: Budget
    lobby: Lobby
    can_profile: bool

    @property
    def limits(self) -> RequestLimits:
        return self.budget.limits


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
            ModelNames(options.names or [settings.model]),
            options.language,
            Transcriber(engine, family),
            Generator(engine, family, settings, options.limits, decoders.decode),
            decoders,
            Budget(options.limits),
            Lobby(options.limits),
            settings.profiler_config is not None,
        )
        _check_language(service)
        await decoders.start()
        yield service


def _check_language(service: Service) -> None:
    """A language that the model lacks must stop the start, or each request would fail."""
    if service.language is None:
        return
    try:
        service.transcriber.check(make_options(language=service.language))
    except InvalidRequestError as error:
        raise StartupError(f"--language: {error}") from None
