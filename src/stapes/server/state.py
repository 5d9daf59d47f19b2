"""What the routes work with."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from stapes.audio.decoder_pool import DecoderPool
from stapes.config.engine import EngineSettings
from stapes.config.limits import Budget, RequestLimits
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import InvalidRequestError, StartupError
from stapes.generation.generator import Generator
from stapes.models.interfaces import Family
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelNames
from stapes.speech.options import make_options
from stapes.speech.transcriber import Transcriber
from stapes.utils.resources import usable_cores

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
    lobby: SessionLimit
    can_profile: bool

    @property
    def limits(self) -> RequestLimits:
        return self.budget.limits


@asynccontextmanager
async def open_service(
    engine: AsyncEngine, family: Family, settings: EngineSettings, options: ServerOptions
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
            SessionLimit(options.limits),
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
