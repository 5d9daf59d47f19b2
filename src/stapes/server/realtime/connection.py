"""A live session on a WebSocket: what every protocol needs, short of its own words."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Budget, Share
from stapes.errors import InvalidRequestError, StapesError, UnavailableError
from stapes.server.errors import UnknownModelError, error_body
from stapes.server.protocol.transcriptions import with_default_language
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelRegistry
from stapes.speech.live.events import Event
from stapes.speech.live.options import LiveOptions, make_live_options
from stapes.speech.live.session import LiveSession
from stapes.speech.transcript import Transcript

MAX_FRAME_BYTES = 16 << 20
# The options that a session's address may hold. They are all text, and so need no parsing.
QUERY_OPTIONS = ("language", "languages", "prompt", "hotwords")
# With this much audio unread, no more is taken from the socket. The sender waits, and nothing is dropped.
_BACKLOG_SECONDS = 60
_SESSION_BYTES = 2 * 4 * SAMPLE_RATE * _BACKLOG_SECONDS
# A large frame is taken in pieces, so that it cannot hold up the event loop.
_PIECE_BYTES = 32_000
_CLOSE_CODES = {400: 1008, 404: 1008, 503: 1013}
_INTERNAL_ERROR, _RESTARTING = 1011, 1012


class LiveConnection(ABC):
    session: LiveSession
    subprotocols: tuple[str, ...] = ()

    def __init__(
        self, socket: WebSocket, registry: ModelRegistry, budget: Budget, sessions: SessionLimit
    ) -> None:
        self.registry = registry
        self.model = registry.default  # A session opens before its client has named a model.
        self.limits = budget.limits
        self._sessions = sessions
        self.socket = socket
        self.reader = PcmReader()
        self.seed = secrets.randbits(63)
        self.has_audio = False  # since the last flush
        self._share = Share(budget)
        self._kept_bytes = 0  # of the share, for text that has not been taken
        self._has_failed = False  # in a reading, which cannot be taken up again
        self._turn = asyncio.Lock()
        self._fed, self._read = asyncio.Event(), asyncio.Event()

    @abstractmethod
    async def greet(self) -> None:
        """Reads the query string. An error ends the session."""

    @abstractmethod
    async def on_frame(self, frame: str | bytes) -> None:
        """An InvalidRequestError costs only this frame."""

    @abstractmethod
    async def on_event(self, event: Event) -> None: ...

    async def on_caught_up(self) -> None:  # noqa: B027 (not every protocol needs it)
        """Called when the events of all audio so far have been delivered."""

    @abstractmethod
    async def conclude(self) -> None:
        """Deliver the text of the audio in hand."""

    @abstractmethod
    def error_frame(self, error: Exception, body: dict[str, Any]) -> dict[str, Any]: ...

    async def run(self) -> None:
        offered = self.socket.scope.get("subprotocols", ())
        await self.socket.accept(next((name for name in self.subprotocols if name in offered), None))
        try:
            with ExitStack() as stack:
                stack.enter_context(self._share).take(_SESSION_BYTES)
                self.model.engine.check_running()
                self.session = await LiveSession.open(self.model.transcriber, make_live_options())
                stack.callback(self.session.close)
                stack.enter_context(self._sessions.admit(self.session))
                await self.greet()
                await self._converse()
        except WebSocketDisconnect:
            pass
        except Exception as error:
            with suppress(WebSocketDisconnect):
                status = await self._send_error(error)
                is_closing = self._sessions.closing.is_set()
                await self.socket.close(
                    _RESTARTING if is_closing else _CLOSE_CODES.get(status, _INTERNAL_ERROR)
                )

    async def _converse(self) -> None:
        tasks = [asyncio.create_task(work) for work in (self._listen(), self._transcribe())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def _listen(self) -> None:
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
        await self.conclude()
        limits = self.limits
        if self._sessions.closing.is_set():
            raise UnavailableError("the server is shutting down")
        if self._is_too_long:
            raise limits.refusal("max_audio_seconds", "the session has reached its limit of {} seconds")
        raise limits.refusal("live_idle_timeout", "nothing has come for {} seconds")

    async def _next_frame(self, closing: asyncio.Task[Any]) -> str | bytes | None:
        """None once the session has to end."""
        if closing.done() or self._is_too_long:
            return None
        receiving = asyncio.create_task(self.socket.receive())
        try:
            patience = self.limits.live_idle_timeout
            await asyncio.wait([receiving, closing], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            has_come = not receiving.cancel()
        if not has_come:
            return None
        if (message := receiving.result())["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        frame: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        return frame

    @property
    def _is_too_long(self) -> bool:
        return self.session.seconds > self.limits.max_audio_seconds

    async def _transcribe(self) -> None:
        while True:
            await self._fed.wait()
            self._fed.clear()
            async with self._turn:
                await self._deliver(self.session.catch_up())
                await self.on_caught_up()

    async def _deliver(self, events: AsyncGenerator[Event]) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await self.on_event(event)
                    self._read.set()
        except StapesError:
            self._has_failed = True
            raise
        self._read.set()

    async def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            while self.session.held_seconds > _BACKLOG_SECONDS:
                self._read.clear()
                await self._read.wait()
            samples = self.reader.read(data[start : start + _PIECE_BYTES])
            self._kept_bytes += (size := len(samples) * TRANSCRIPT_BYTES_PER_SECOND // SAMPLE_RATE)
            try:
                self._share.take(size, begun=True)
            except StapesError as error:  # It is no fault of this frame, so the session must end.
                raise UnavailableError(str(error)) from None
            self.session.feed(samples)
            self.has_audio = True
            self._fed.set()
            await asyncio.sleep(0)

    async def flush(self) -> None:
        self.session.feed(self.reader.drain())
        self.has_audio, self.session.is_ending = False, True
        async with self._turn:
            self.session.is_ending = False
            await self._deliver(self.session.flush())

    async def discard(self) -> None:
        self.reader.drain()
        self.has_audio, self.session.is_ending = False, True
        async with self._turn:
            await self._deliver(self.session.catch_up())
            self.session.is_ending = False
            self.session.discard()
        await self.take_transcript()  # It is empty, and frees what the text held.

    async def read_options(self, fields: dict[str, Any]) -> LiveOptions:
        """On a thread, as a list of hotwords may be long."""
        fields = with_default_language(fields, self.model.language)
        return await asyncio.to_thread(make_live_options, self.seed, **fields)

    async def configure(self, options: LiveOptions) -> None:
        """A change ends the utterance in hand, so that it applies to just the audio that follows."""
        if options != self.session.options:
            self.model.transcriber.check(options.speech)
            had_audio = self.has_audio
            await self.flush()
            self.has_audio = had_audio
            await self.session.configure(options)

    async def take_transcript(self) -> Transcript:
        self._share.give_back(self._kept_bytes)
        self._kept_bytes = 0
        return await self.session.take_transcript()

    async def send(self, frame: dict[str, Any]) -> None:
        await self.socket.send_text(msgspec.json.encode(frame).decode())

    async def _send_error(self, error: Exception) -> int:
        body = error_body(error)["error"]
        # A message may quote text that is not valid Unicode.
        body["message"] = body["message"].encode(errors="replace").decode()
        await self.send(self.error_frame(error, body))
        return int(body["code"])
