"""A live session on a WebSocket: admission, back-pressure, timeouts and errors, for any protocol.

Two tasks run for each connection. One receives frames and feeds their audio to the session. The other has
the session transcribe what was fed, and hands its events to the protocol.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import msgspec
from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect

from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Budget, Share
from stapes.errors import InvalidRequestError, StapesError, UnavailableError
from stapes.server.errors import UnknownModelError, error_body
from stapes.server.protocol.errors import ErrorInfo
from stapes.server.protocol.transcriptions import with_default_language
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelRegistry
from stapes.speech.live.events import Event
from stapes.speech.live.options import LiveOptions, make_live_options
from stapes.speech.live.session import LiveSession
from stapes.speech.transcript import Transcript

# A frame is held whole in memory. This is uvicorn's default, and over four minutes of audio in base64.
MAX_FRAME_BYTES = 16 << 20
# The options that a session's address may hold. They are all text, and so need no parsing.
QUERY_OPTIONS = ("language", "languages", "prompt", "hotwords", "replacements")
# With this much audio not yet transcribed, no more is taken from the socket. The sender waits, and nothing is
# dropped.
_MAX_BACKLOG_SECONDS = 60
# What a session takes of the memory budget: its backlog in float32, and a copy.
_SESSION_BYTES = 2 * 4 * SAMPLE_RATE * _MAX_BACKLOG_SECONDS
# A large frame is fed in slices, so that it cannot hold up the event loop. This is a second at 16 kHz.
_SLICE_BYTES = 32_000
# By the HTTP status of the error that ends a session.
_CLOSE_CODES = {
    400: status.WS_1008_POLICY_VIOLATION,
    404: status.WS_1008_POLICY_VIOLATION,
    503: status.WS_1013_TRY_AGAIN_LATER,
}


class LiveConnection(ABC):
    """The base of each protocol's connection. A subclass reads the frames and writes the events."""

    session: LiveSession
    subprotocols: tuple[str, ...] = ()

    def __init__(
        self, socket: WebSocket, registry: ModelRegistry, budget: Budget, sessions: SessionLimit
    ) -> None:
        self.socket = socket
        self.registry = registry
        self.model = registry.default  # A session opens before its client has named a model.
        self.limits = budget.limits
        self.reader = PcmReader()
        self.has_audio = False  # since the last flush
        self._sessions = sessions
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
    async def on_frame(self, frame: str | bytes) -> None:
        """Handles a frame from the client. An `InvalidRequestError` refuses only this frame."""

    @abstractmethod
    async def on_event(self, event: Event) -> None:
        """Handles an event of the session."""

    async def on_caught_up(self) -> None:  # noqa: B027 (not every protocol needs it)
        """Is called when the events of all audio so far have been delivered."""

    @abstractmethod
    async def finalize(self) -> None:
        """Delivers the final text of the audio since the last flush."""

    @abstractmethod
    def error_frame(self, error: Exception, info: ErrorInfo) -> Mapping[str, object]:
        """Writes an error in the protocol's shape."""

    async def run(self) -> None:
        """Accepts the WebSocket, and serves it until either side ends the session."""
        offered = self.socket.scope.get("subprotocols", ())
        await self.socket.accept(next((name for name in self.subprotocols if name in offered), None))
        try:
            with ExitStack() as stack:
                stack.enter_context(self._share).take(_SESSION_BYTES)
                self.model.engine.check_running()
                self.session = await LiveSession.open(self.model.transcriber, make_live_options())
                stack.callback(self.session.close)
                stack.enter_context(self._sessions.admit(self.session))
                await self.on_open()
                await self._run_loops()
        except WebSocketDisconnect:
            pass
        except Exception as error:
            with suppress(WebSocketDisconnect):
                http_status = await self._send_error(error)
                if self._sessions.closing.is_set():
                    await self.socket.close(status.WS_1012_SERVICE_RESTART)
                else:
                    await self.socket.close(_CLOSE_CODES.get(http_status, status.WS_1011_INTERNAL_ERROR))

    async def _run_loops(self) -> None:
        """Runs both loops until one of them raises."""
        tasks = [asyncio.create_task(loop) for loop in (self._receive_loop(), self._transcribe_loop())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def _receive_loop(self) -> None:
        """Handles frames until the server must end the session. Then it delivers the text, and says why."""
        closing = asyncio.create_task(self._sessions.closing.wait())
        try:
            while (frame := await self._next_frame(closing)) is not None:
                try:
                    await self.on_frame(frame)
                except (InvalidRequestError, UnknownModelError) as error:
                    if self._has_failed:
                        raise
                    await self._send_error(error)
        finally:
            closing.cancel()
        await self.finalize()
        if self._sessions.closing.is_set():
            raise UnavailableError("the server is shutting down")
        if self._is_too_long:
            raise self.limits.refusal("max_audio_seconds", "the session has reached its limit of {} seconds")
        raise self.limits.refusal("live_idle_timeout", "nothing has come for {} seconds")

    async def _next_frame(self, closing: asyncio.Task[Any]) -> str | bytes | None:
        """Waits for a frame. Returns None at a shutdown, or if the session is too long or has been idle."""
        if closing.done() or self._is_too_long:
            return None
        receiving = asyncio.create_task(self.socket.receive())
        try:
            timeout = self.limits.live_idle_timeout
            await asyncio.wait([receiving, closing], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            was_still_waiting = receiving.cancel()
        if was_still_waiting:
            return None
        if (message := receiving.result())["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        frame: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        return frame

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
        fields = with_default_language(fields, self.model.language)
        return await asyncio.to_thread(make_live_options, self._default_seed, **fields)

    async def configure(self, options: LiveOptions) -> None:
        """Applies options. A change ends the current utterance, so it affects only the audio that follows."""
        if options != self.session.options:
            self.model.transcriber.check(options.speech)
            had_audio = self.has_audio
            await self.flush()
            self.has_audio = had_audio
            await self.session.configure(options)

    async def take_transcript(self) -> Transcript:
        """Takes the session's text so far, and returns its memory to the budget."""
        self._share.give_back(self._transcript_bytes)
        self._transcript_bytes = 0
        return await self.session.take_transcript()

    async def send(self, frame: Mapping[str, object]) -> None:
        await self.socket.send_text(msgspec.json.encode(frame).decode())

    async def _send_error(self, error: Exception) -> int:
        """Sends an error's frame, and returns the HTTP status that it would have had."""
        info = error_body(error)["error"]
        # A message may quote text that is not valid Unicode.
        info["message"] = info["message"].encode(errors="replace").decode()
        await self.send(self.error_frame(error, info))
        return info["code"]
