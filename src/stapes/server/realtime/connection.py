"""A client's live session: admission, its model, back-pressure and timeouts, for any protocol.

Two tasks run for each connection. One receives frames and feeds their audio to the session. The other has
the session transcribe what was fed, and hands its events to the protocol.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import Any, Generic, TypeVar

from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Budget, Share
from stapes.errors import InvalidRequestError, StapesError, UnavailableError
from stapes.server.errors import UnknownModelError
from stapes.server.protocol.transcriptions import with_default_language
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelEntry, ModelRegistry
from stapes.speech.live.events import Event
from stapes.speech.live.options import LiveOptions, make_live_options
from stapes.speech.live.session import LiveSession
from stapes.speech.transcript import Transcript
from stapes.utils.tasks import cancel_and_wait

# A frame is held whole in memory. This is uvicorn's default, and over four minutes of audio in base64.
MAX_FRAME_BYTES = 16 << 20
# With this much audio not yet transcribed, no more is taken from the socket. The sender waits, and nothing is
# dropped.
_MAX_BACKLOG_SECONDS = 60
# What a session takes of the memory budget: its backlog in float32, and a copy.
_SESSION_BYTES = 2 * 4 * SAMPLE_RATE * _MAX_BACKLOG_SECONDS
# A large frame is fed in slices, so that it cannot hold up the event loop. This is a second at 16 kHz.
_SLICE_BYTES = 32_000

Frame = TypeVar("Frame")


class LiveConnection(ABC, Generic[Frame]):
    """The base of each protocol's connection. A subclass reads the frames and writes the events."""

    session: LiveSession

    def __init__(self, registry: ModelRegistry, budget: Budget, sessions: SessionLimit) -> None:
        self.registry = registry
        self._entry = registry.get(None)  # A session opens before its client has named a model.
        self._model_use = AsyncExitStack()  # keeps any other model loaded
        self.limits = budget.limits
        self.reader = PcmReader()
        self.has_audio = False  # since the last flush
        self.sessions = sessions
        self._default_seed = secrets.randbits(63)  # drawn once, so that repeated options are no change
        self._share = Share(budget)
        self._transcript_bytes = 0  # of the share, for text that the session still holds
        self._has_failed = False  # while transcribing, which cannot be resumed
        self._session_lock = asyncio.Lock()  # held while the session's events are delivered
        self._audio_fed, self._audio_consumed = asyncio.Event(), asyncio.Event()

    @abstractmethod
    async def on_open(self) -> None:
        """Reads the query string, and greets the client. An error ends the session."""

    @abstractmethod
    async def on_frame(self, frame: Frame) -> None:
        """Handles a frame from the client. An `InvalidRequestError` refuses only this frame."""

    @abstractmethod
    async def on_event(self, event: Event) -> None:
        """Handles an event of the session."""

    async def on_caught_up(self) -> None:
        """Is called when the events of all audio so far have been delivered."""

    @abstractmethod
    async def finalize(self) -> None:
        """Delivers the final text of the audio since the last flush."""

    @abstractmethod
    async def receive(self) -> Frame:
        """Waits for a frame. It raises an error of the protocol's own if the client has left."""

    @abstractmethod
    async def on_refusal(self, error: Exception) -> None:
        """Tells the client why a frame was refused. The session goes on unless this raises."""

    async def serve(self) -> None:
        """Runs the session, and raises whatever ends it."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self._share).take(_SESSION_BYTES)
            stack.push_async_callback(lambda: self._model_use.aclose())
            self.registry.default.engine.check_running()
            self.session = await LiveSession.open(self.registry.default.transcriber, make_live_options())
            stack.callback(self.session.close)
            stack.enter_context(self.sessions.admit(self.session))
            await self.on_open()
            await self._run_loops()

    async def _run_loops(self) -> None:
        """Runs both loops until one of them raises."""
        tasks = [asyncio.create_task(loop) for loop in (self._receive_loop(), self._transcribe_loop())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(tasks)
        done.pop().result()

    async def _receive_loop(self) -> None:
        """Handles frames until the server must end the session. Then it delivers the text, and says why."""
        closing = asyncio.create_task(self.sessions.closing.wait())
        try:
            while (frame := await self._next_frame(closing)) is not None:
                try:
                    await self.on_frame(frame)
                except (InvalidRequestError, UnknownModelError) as error:
                    if self._has_failed:
                        raise
                    await self.on_refusal(error)
        finally:
            closing.cancel()
        await self.finalize()
        if self.sessions.closing.is_set():
            raise UnavailableError("the server is shutting down")
        if self._is_too_long:
            raise self.limits.refusal("max_audio_seconds", "the session has reached its limit of {} seconds")
        raise self.limits.refusal("live_idle_timeout", "nothing has come for {} seconds")

    async def _next_frame(self, closing: asyncio.Task[Any]) -> Frame | None:
        """Waits for a frame. Returns None at a shutdown, or if the session is too long or has been idle."""
        if closing.done() or self._is_too_long:
            return None
        receiving = asyncio.create_task(self.receive())
        try:
            timeout = self.limits.live_idle_timeout
            await asyncio.wait([receiving, closing], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            was_still_waiting = receiving.cancel()
        return None if was_still_waiting else receiving.result()

    @property
    def _is_too_long(self) -> bool:
        return self.session.seconds > self.limits.max_audio_seconds

    async def _transcribe_loop(self) -> None:
        while True:
            await self._audio_fed.wait()
            self._audio_fed.clear()
            async with self._session_lock:
                await self._deliver(self.session.catch_up())
                await self.on_caught_up()

    async def _deliver(self, events: AsyncGenerator[Event]) -> None:
        """Hands the session's events to the protocol, and wakes a `feed` that waits for room."""
        try:
            async with aclosing(events):
                async for event in events:
                    await self.on_event(event)
                    self._audio_consumed.set()
        except StapesError:
            self._has_failed = True
            raise
        self._audio_consumed.set()

    async def feed(self, data: bytes) -> None:
        """Gives audio to the session. It waits while the backlog is full."""
        for start in range(0, len(data), _SLICE_BYTES):
            while self.session.held_seconds > _MAX_BACKLOG_SECONDS:
                self._audio_consumed.clear()
                await self._audio_consumed.wait()
            samples = self.reader.read(data[start : start + _SLICE_BYTES])
            size = len(samples) * TRANSCRIPT_BYTES_PER_SECOND // SAMPLE_RATE
            self._transcript_bytes += size
            try:
                self._share.take(size, begun=True)
            except StapesError as error:  # It is no fault of this frame, so the session must end.
                raise UnavailableError(str(error)) from None
            self.session.feed(samples)
            self.has_audio = True
            self._audio_fed.set()
            await asyncio.sleep(0)

    async def flush(self) -> None:
        """Ends the current utterance, and delivers its events."""
        self.session.feed(self.reader.drain())
        self.has_audio, self.session.is_ending = False, True
        async with self._session_lock:
            self.session.is_ending = False
            await self._deliver(self.session.flush())

    async def discard(self) -> None:
        """Drops the current utterance. Those that ended before it are still delivered."""
        self.reader.drain()
        self.has_audio, self.session.is_ending = False, True
        async with self._session_lock:
            await self._deliver(self.session.catch_up())
            self.session.is_ending = False
            self.session.discard()
        await self.take_transcript()  # It is empty, and frees what the text held.

    async def make_options(self, fields: dict[str, Any]) -> LiveOptions:
        """Validates a session's options. It does so on a thread, as a list of hotwords may be long."""
        fields = with_default_language(fields, self._entry.language)
        return await asyncio.to_thread(make_live_options, self._default_seed, **fields)

    async def check(self, options: LiveOptions, model_name: object = None) -> None:
        """Refuses what `configure` would refuse."""
        async with self.registry.use(self._entry_of(model_name)) as model:
            model.transcriber.check(options.speech)

    async def configure(self, options: LiveOptions, model_name: object = None) -> None:
        """Applies options. A change ends the current utterance, so it affects only the audio that follows."""
        entry = self._entry_of(model_name)
        if options == self.session.options and entry is self._entry:
            return
        async with AsyncExitStack() as use:
            model = await use.enter_async_context(self.registry.use(entry))
            model.transcriber.check(options.speech)
            had_audio = self.has_audio
            await self.flush()
            self.has_audio = had_audio
            await self.session.configure(options, model.transcriber)
            earlier, self._model_use, self._entry = self._model_use, use.pop_all(), entry
        await earlier.aclose()

    def _entry_of(self, model_name: object) -> ModelEntry:
        return self._entry if model_name is None else self.registry.get(model_name)

    async def take_transcript(self) -> Transcript:
        """Takes the session's text so far, and returns its memory to the budget."""
        self._share.give_back(self._transcript_bytes)
        self._transcript_bytes = 0
        return await self.session.take_transcript()
