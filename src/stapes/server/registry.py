"""The models that a server offers: their names, loading them on first use, and unloading them for room."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stapes.audio.decoder_pool import DecoderPool
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import StapesError, UnavailableError, shown
from stapes.models.interfaces import Family
from stapes.models.names import full_name, hub_name
from stapes.server.errors import UnknownModelError
from stapes.server.served_model import ServedModel, serve_model
from stapes.speech.recognizers.limits import known_languages
from stapes.speech.recognizers.registry import make_recognizer
from stapes.utils.resources import available_memory
from stapes.utils.tasks import cancel_and_wait

log = logging.getLogger(__name__)

# Clients written for OpenAI and for FunASR send these names whatever the server runs. OpenAI dates its
# snapshots.
_ALIASES = re.compile(
    r"whisper-1|fun-asr-nano"
    r"|(gpt-(4o-|4o-mini-)?transcribe(-diarize)?|gpt-realtime-whisper|gpt-live-transcribe)(-\d{4}-\d\d-\d\d)?"
)
_ENGINE_BYTES = 700 << 20  # what an engine takes besides its weights
_MIN_FREE_BYTES = 256 << 20  # With less, an idle model is unloaded.
_MEMORY_CHECK_SECONDS = 1
_ROOM_TIMEOUT_SECONDS = 60  # that a model waits for another to become idle
_DRAIN_SECONDS = 10  # of that, for which the other's new requests wait, so that it can become idle
_RETRY_SECONDS = 10  # after a failed load, since each attempt takes cores from the other models


class Abilities(NamedTuple):
    languages: tuple[str, ...]
    can_translate: bool


@dataclass(eq=False, kw_only=True)
class ModelEntry:
    """A model that requests may ask for."""

    settings: EngineSettings
    family: Family
    names: tuple[str, ...]  # as /v1/models lists them
    language: str | None = None  # of the requests that name none
    loaded: ServedModel | None = None
    users: int = 0
    last_used: float = 0.0
    created: int = field(default_factory=lambda: int(time.time()))
    _abilities: Abilities | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.settings.model)

    def abilities(self, engine: AsyncEngine) -> Abilities:
        """The first call may read the model's tokenizer. Any engine will do, as the model need not run."""
        if self._abilities is None:
            recognizer = make_recognizer(engine, self.family)
            languages = known_languages(recognizer) if recognizer else ()
            self._abilities = Abilities(languages, bool(recognizer and recognizer.capabilities.translation))
        return self._abilities

    def needed_bytes(self) -> int:
        """An estimate. Weights that have not been downloaded yet count as nothing."""
        folder = Path(self.settings.snapshot or self.full_name)
        kinds = (folder.glob(pattern) for pattern in ("*.safetensors", "*.bin", "*.pt"))
        return _ENGINE_BYTES + max(sum(file.stat().st_size for file in files) for files in kinds)


class ModelRegistry:
    """Finds the model for a request. The first is the default, and is always loaded."""

    def __init__(self, entries: Sequence[ModelEntry], limits: RequestLimits, decoders: DecoderPool) -> None:
        self.entries = tuple(entries)
        self._limits, self._decoders = limits, decoders
        self._by_name = {name: entry for entry in entries for name in entry.names}
        self._by_full_name = {full_name(name): entry for name, entry in self._by_name.items()}
        self._loads: dict[ModelEntry, asyncio.Task[None]] = {}
        self._retry_times: dict[ModelEntry, float] = {}
        self._changing = asyncio.Lock()  # One model loads at a time, so each sees the memory that is left.
        self._released = asyncio.Event()
        self._draining: tuple[ModelEntry, float] | None = None  # until that time
        self._error: UnavailableError | None = None  # once it has been closed
        self._memory_watch = asyncio.create_task(self._watch_memory()) if entries[1:] else None
        self.default.engine.on_busy_change = self._share_cores

    def __iter__(self) -> Iterator[ServedModel]:
        """The models that are loaded."""
        return (entry.loaded for entry in self.entries if entry.loaded)

    @property
    def default(self) -> ServedModel:
        assert self.entries[0].loaded
        return self.entries[0].loaded

    def get(self, name: object) -> ModelEntry:
        """Returns the model of that name, or raises `UnknownModelError`.

        A short name such as `tiny` and its name on the hub stand for each other. No name, or one of OpenAI's
        or FunASR's, stands for the default.
        """
        if name is None:
            return self.entries[0]
        if isinstance(name, str):
            if entry := self._by_name.get(name) or self._by_full_name.get(hub_name(name)):
                return entry
            if _ALIASES.fullmatch(name):
                return self.entries[0]
        served = ", ".join(repr(entry.names[0]) for entry in self.entries)
        raise UnknownModelError(f"the model {shown(name)} is not served here; this server runs {served}")

    @asynccontextmanager
    async def use(self, entry: ModelEntry) -> AsyncIterator[ServedModel]:
        """Loads the model if need be, and keeps it loaded within the block."""
        if self._draining and self._draining[0] is entry:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._draining[1] - time.monotonic()), self._changing:
                    pass
        entry.users += 1
        try:
            while entry.loaded is None:
                if self._error:
                    raise UnavailableError(str(self._error))
                load = self._loads.get(entry)
                if load is None or (load.done() and time.monotonic() > self._retry_times.get(entry, 0)):
                    load = self._loads[entry] = asyncio.create_task(self._load(entry))
                await asyncio.wait([load])  # It goes on for the others if this request is cancelled.
                if not load.cancelled() and (error := load.exception()):
                    raise UnavailableError(f"the model {entry.names[0]!r} cannot be loaded: {error}")
            yield entry.loaded
        finally:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()
            self._released.set()

    async def close(self, error: UnavailableError | None = None) -> None:
        """Ends all engines, and fails their unfinished requests."""
        self._error = error or UnavailableError("the server is shutting down")
        tasks = [*self._loads.values(), *filter(None, [self._memory_watch])]
        await cancel_and_wait(tasks)
        extras = (self._unload(entry) for entry in self.entries[1:])
        await asyncio.gather(self.default.engine.close(error), *extras)

    async def _load(self, entry: ModelEntry) -> None:
        async with self._changing:
            try:
                await self._make_room(entry)
            finally:
                self._draining = None
            log.info("Loading %s", entry.names[0])
            engine = AsyncEngine(entry.settings, self._limits.step_timeout)
            try:
                parts = entry.names[0], engine, entry.family, entry.settings, self._limits, self._decoders
                model = await asyncio.to_thread(serve_model, *parts)
                await engine.start()
            except BaseException as error:
                if isinstance(error, Exception):
                    is_expected = isinstance(error, StapesError)
                    log.error("%s cannot be loaded: %s", entry.names[0], error, exc_info=not is_expected)
                self._retry_times[entry] = time.monotonic() + _RETRY_SECONDS
                await engine.close()
                await asyncio.to_thread(engine.wait)
                raise
            engine.on_busy_change, entry.loaded, entry.last_used = self._share_cores, model, time.monotonic()

    async def _make_room(self, entry: ModelEntry) -> None:
        """Unloads others until it fits. If there are none, it is tried anyway, as its size is an estimate."""
        deadline = time.monotonic() + _ROOM_TIMEOUT_SECONDS
        while (count := len([*self])) > 1:
            if count < self._limits.max_loaded_models and entry.needed_bytes() < available_memory():
                return
            if not await self._unload_least_recent():
                loaded = (each for each in self.entries[1:] if each.loaded)
                oldest = min(loaded, key=lambda each: each.last_used)
                self._draining = self._draining or (oldest, time.monotonic() + _DRAIN_SECONDS)
                self._released.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), deadline - time.monotonic())
                if time.monotonic() >= deadline:
                    raise UnavailableError("there is no room for it while the other models are in use")

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
            if len([*self]) > 1 and available_memory() < _MIN_FREE_BYTES:
                await self._unload_least_recent()

    async def _unload_least_recent(self) -> bool:
        idle = [entry for entry in self.entries[1:] if entry.loaded and not entry.users]
        if idle:
            entry = min(idle, key=lambda entry: entry.last_used)
            log.info("Unloading %s to make room", entry.names[0])
            await self._unload(entry)
        return bool(idle)

    async def _unload(self, entry: ModelEntry) -> None:
        if model := entry.loaded:
            entry.loaded = None
            await model.engine.close(self._error)
            await asyncio.to_thread(model.engine.wait)

    def _share_cores(self) -> None:
        busy = [model.engine for model in self if model.engine.busy]
        for engine in busy:
            engine.share_cores(len(busy))
