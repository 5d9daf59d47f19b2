"""What all requests share, whichever model they ask for."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.requests import HTTPConnection

from stapes.audio.decoder_pool import DecoderPool
from stapes.config.engine import EngineSettings
from stapes.config.limits import Budget, RequestLimits
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import InvalidRequestError, StartupError
from stapes.generation.generator import TextGenerator
from stapes.models.interfaces import Family
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelRegistry, ServedModel
from stapes.speech.options import make_options
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.transcriber import Transcriber
from stapes.utils.resources import usable_cores

# One audio decoder keeps up with several cores of a CPU engine, but a GPU needs several decoders.
_CORES_PER_DECODER_ON_CPU, _CORES_PER_DECODER_ON_GPU = 6, 2
# Each is a process, so their number is bounded. The pool adds more for a while if files are slow.
_MAX_DECODERS = 16


class ServerState:
    """The served models, the audio decoders, the memory budget and the limit on live sessions."""

    def __init__(self, registry: ModelRegistry, decoders: DecoderPool, limits: RequestLimits) -> None:
        self.registry = registry
        self.decoders = decoders
        self.limits = limits
        self.budget = Budget(limits)
        self.sessions = SessionLimit(limits)


def state_of(connection: HTTPConnection) -> ServerState:
    """The state that `create_app` gave to the application of this request or WebSocket."""
    state: ServerState = connection.app.state.server
    return state


@asynccontextmanager
async def open_state(
    engine: AsyncEngine, family: Family, settings: EngineSettings, options: ServerOptions
) -> AsyncIterator[ServerState]:
    """Starts the audio decoders, and closes them and the engine at the end.

    The caller awaits the engine's start, so that it can do other work while the model loads.
    """
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        decoders = DecoderPool(_num_decoders(settings), limits=options.limits)
        stack.push_async_callback(decoders.close)
        recognizer, speakers = make_recognizer(engine, family), EngineSpeakerModels(engine, settings)
        if recognizer and settings.load_format not in ("safetensors", "dummy"):
            speakers.fetch()  # Now, so that the operator learns at once if the stand-by is used.
        model = ServedModel(
            path=settings.model,
            names=tuple(options.names) or (settings.model,),
            engine=engine,
            transcriber=Transcriber(recognizer, speakers),
            generator=TextGenerator(engine, family, settings, options.limits, decoders.decode),
            language=options.language,
            can_profile=settings.profiler_config is not None,
        )
        _check_language(model)
        await decoders.start()
        yield ServerState(ModelRegistry([model]), decoders, options.limits)


def _num_decoders(settings: EngineSettings) -> int:
    cores_per_decoder = _CORES_PER_DECODER_ON_GPU if settings.may_use_gpu else _CORES_PER_DECODER_ON_CPU
    return min(-(-usable_cores() // cores_per_decoder), _MAX_DECODERS)


def _check_language(model: ServedModel) -> None:
    """Stops the start if the model lacks its default language, since every request would fail."""
    if model.language is None:
        return
    try:
        model.transcriber.check(make_options(language=model.language))
    except InvalidRequestError as error:
        raise StartupError(f"--language: {error}") from None
