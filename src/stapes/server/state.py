"""What all requests share, whichever model they ask for."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from starlette.requests import HTTPConnection

from stapes.audio.decoder_pool import DecoderPool, pool_for
from stapes.config.engine import EngineSettings
from stapes.config.limits import Budget, RequestLimits
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import InvalidRequestError, StartupError, UnavailableError
from stapes.models.interfaces import Family
from stapes.models.names import full_name
from stapes.models.registry import open_model
from stapes.server.jobs.runner import Jobs
from stapes.server.jobs.store import JobStore
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelEntry, ModelRegistry
from stapes.server.served_model import ServedModel, serve_model
from stapes.speech.options import make_options
from stapes.speech.recognizers.registry import make_recognizer
from stapes.utils.files import data_folder

log = logging.getLogger(__name__)


class ServerState:
    """The served models, the audio decoders, the memory budget, the limit on live sessions and the jobs."""

    def __init__(self, registry: ModelRegistry, decoders: DecoderPool, limits: RequestLimits) -> None:
        self.registry = registry
        self.decoders = decoders
        self.limits = limits
        self.budget = Budget(limits)
        self.sessions = SessionLimit(limits)
        self.jobs: Jobs | None = None
        self.why_no_jobs = "its workers share no disk; run it without Ray"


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
        decoders = pool_for(settings, options.limits)
        stack.push_async_callback(decoders.close)
        names = tuple(options.names) or (settings.model,)
        model = serve_model(names[0], engine, family, settings, options.limits, decoders)
        _check_language(model, options.language)
        default = ModelEntry(
            settings=settings, family=family, names=names, language=options.language, loaded=model
        )
        registry = ModelRegistry(
            [default, *_extra_models(default, engine, options)], options.limits, decoders
        )
        stack.push_async_callback(registry.close)
        await decoders.start()
        yield ServerState(registry, decoders, options.limits)


def _extra_models(default: ModelEntry, engine: AsyncEngine, options: ServerOptions) -> list[ModelEntry]:
    """Reads each one's config now, so that a wrong name stops the start. The weights wait for a request."""
    # These settings describe the default model's own files.
    shared = replace(default.settings, revision=None, commit=None, snapshot=None, max_model_len=None)
    entries, taken = [], {default.full_name, *map(full_name, default.names)}
    for name in options.extra_models:
        if full_name(name) in taken:
            raise StartupError(f"--extra-models: {name} is served already")
        taken.add(full_name(name))
        try:
            settings, family = open_model(replace(shared, model=name))
            if options.language and (recognizer := make_recognizer(engine, family)):
                recognizer.validate(make_options(language=options.language))  # It needs no engine of its own.
        except (StartupError, InvalidRequestError) as error:
            raise StartupError(f"--extra-models {name}: {error}") from None
        entries.append(ModelEntry(settings=settings, family=family, names=(name,), language=options.language))
    return entries


@asynccontextmanager
async def running_jobs(state: ServerState, options: ServerOptions) -> AsyncIterator[None]:
    """Runs the stored jobs. A default folder that cannot be used, as in a container, stops nothing else."""
    folder = Path(options.data_dir).expanduser() if options.data_dir else data_folder()
    try:
        store = await asyncio.to_thread(JobStore, folder, state.limits)
    except UnavailableError as error:
        if options.data_dir:
            raise StartupError(f"--data-dir {folder}: {error}") from None
        state.why_no_jobs = f"{error}; give it a --data-dir"
        log.warning("This server takes no jobs in %s: %s", folder, state.why_no_jobs)
    else:
        state.jobs = Jobs(store, state.registry, state.decoders, state.budget)
        state.jobs.start()
    try:
        yield
    finally:
        if state.jobs:
            await state.jobs.close()


def _check_language(model: ServedModel, language: str | None) -> None:
    """Stops the start if the model lacks its default language, since every request would fail."""
    if language is None:
        return
    try:
        model.transcriber.check(make_options(language=language))
    except InvalidRequestError as error:
        raise StartupError(f"--language: {error}") from None
