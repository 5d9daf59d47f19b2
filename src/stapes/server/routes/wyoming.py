"""The Wyoming protocol, which Home Assistant speaks, on a TCP port of its own. It has no keys."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, cast

from wyoming.asr import (
    Transcribe,
    Transcript,
    TranscriptChunk,
    TranscriptStart,
    TranscriptStop,
    VadSensitivity,
)
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Describe, Info
from wyoming.ping import Ping, Pong

from stapes.audio.pcm import PcmReader
from stapes.errors import InvalidRequestError, UnavailableError, shown
from stapes.server.errors import error_body
from stapes.server.realtime.connection import LiveConnection
from stapes.server.state import ServerState
from stapes.speech.live import events
from stapes.speech.terms.lists import MAX_TERM_CHARS, MAX_TERMS
from stapes.utils.tasks import cancel_and_wait
from stapes.utils.version import __version__

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 100  # They need no key, and must leave the open files to HTTP.
_MAX_EVENT_BYTES = 2 << 20
_ATTRIBUTION = Attribution("Stapes", "")


@asynccontextmanager
async def serving_wyoming(listener: socket.socket, state: ServerState) -> AsyncIterator[None]:
    clients: set[asyncio.Task[Any]] = set()
    info = _describe(state)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.add(task := cast(asyncio.Task[Any], asyncio.current_task()))
        try:
            with suppress(asyncio.CancelledError):
                await _Client(reader, writer, state).run(info, is_admitted=len(clients) <= _MAX_CONNECTIONS)
        finally:
            clients.remove(task)
            writer.close()

    server = await asyncio.start_server(serve, sock=listener)
    try:
        yield
    finally:
        server.close()
        await cancel_and_wait(clients)


def _describe(state: ServerState) -> Info:
    """Home Assistant never names a model, so the default one's languages are those that it can use."""
    languages = list(state.registry.default.transcriber.languages)
    if "no" in languages:
        languages.append("nb")  # Home Assistant's code for Norwegian
    name = state.registry.default.name
    models = [AsrModel(name, _ATTRIBUTION, True, name, None, languages)]
    program = AsrProgram(
        "stapes",
        _ATTRIBUTION,
        True,
        "Speech to text",
        __version__,
        models,
        supports_transcript_streaming=True,
    )
    return Info(asr=[program])


class _BoundedReader:
    """The library reads whatever length an event states."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader, self.readline = reader, reader.readline

    async def readexactly(self, count: int) -> bytes:
        if count > _MAX_EVENT_BYTES:
            raise UnavailableError(f"an event may have {_MAX_EVENT_BYTES} bytes; send the audio in chunks")
        return await self._reader.readexactly(count)


@contextmanager
def _parsing() -> Iterator[None]:
    """The library checks nothing, and so fails in many ways on an event that lacks a field."""
    try:
        yield
    except InvalidRequestError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, ZeroDivisionError) as error:
        raise InvalidRequestError(f"the event is not valid Wyoming ({shown(error)})") from None


class _Client:
    """One connection. An error ends it, since Home Assistant would wait for a transcript for ever."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, state: ServerState
    ) -> None:
        self._reader, self._writer = cast(asyncio.StreamReader, _BoundedReader(reader)), writer
        self._state = state

    async def run(self, info: Info, *, is_admitted: bool) -> None:
        with suppress(OSError, EOFError):
            try:
                if not is_admitted:
                    raise UnavailableError(f"the server has its limit of {_MAX_CONNECTIONS} Wyoming clients")
                await self._serve(info)
            except (OSError, EOFError):
                raise
            except Exception as error:
                body = error_body(error)["error"]
                await self.send(Error(body["message"].encode(errors="replace").decode(), body["type"]))

    async def _serve(self, info: Info) -> None:
        request = Transcribe()
        while True:
            async with asyncio.timeout(self._state.limits.live_idle_timeout):
                event = await self.receive()
            if Describe.is_type(event.type):
                await self.send(info)
            elif Transcribe.is_type(event.type):
                with _parsing():
                    request = Transcribe.from_event(event)
            elif any(kind.is_type(event.type) for kind in (AudioStart, AudioChunk, AudioStop)):
                with suppress(_AudioEnded):
                    await _Command(self, self._state, request, event).serve()
                request = Transcribe()

    async def receive(self) -> Event:
        """Answers pings by itself. The protocol has a server drop any event that it does not know."""
        while True:
            with _parsing():
                if (event := await async_read_event(self._reader)) is None:
                    raise EOFError
                if not Ping.is_type(event.type):
                    return event
                pong = Pong(Ping.from_event(event).text)
            await self.send(pong)

    @property
    def is_reading(self) -> bool:
        return not self._writer.transport.get_write_buffer_size()

    async def send(self, message: Eventable) -> None:
        async with asyncio.timeout(self._state.limits.stall_timeout):
            await async_write_event(message.event(), self._writer)


class _AudioEnded(Exception):
    """Ends a session as its client wished."""


class _Command(LiveConnection[Event]):
    """The audio up to the next `audio-stop`, which is transcribed while it arrives."""

    def __init__(self, client: _Client, state: ServerState, request: Transcribe, first: Event) -> None:
        super().__init__(state.registry, state.budget, state.sessions)
        self._client, self._request = client, request
        self._first: Event | None = first
        self._converter = AudioChunkConverter(width=2, channels=1)
        self._text = ""

    async def on_open(self) -> None:
        request = self._request
        with _parsing():
            names = [*(request.transcript_names or ()), *(request.transcript_terms or ())]
            # They are the names of devices, which hold no weights. An odd one must not fail every command.
            usable = [name for name in names if name.isprintable() and "\ufffd" not in name and name.strip()]
            hotwords = {name[:MAX_TERM_CHARS]: 1 for name in usable[:MAX_TERMS]}
            if lost := [name for name in names if name not in hotwords]:
                message = "%d of a Wyoming client's names and terms are left out or cut short, such as %s"
                log.warning(message, len(lost), shown(lost[0]))
            if request.vad_sensitivity not in (None, VadSensitivity.DEFAULT):
                log.info(
                    "Wyoming's vad_sensitivity has no effect: the client ends a command, with audio-stop"
                )
        options = await self.make_options({"language": request.language, "hotwords": hotwords})
        await self.configure(options, request.name)
        await self._client.send(TranscriptStart(request.context, request.language))

    async def receive(self) -> Event:
        first, self._first = self._first, None
        return first or await self._client.receive()

    async def on_frame(self, frame: Event) -> None:
        if AudioStop.is_type(frame.type):
            await self.finalize()
            raise _AudioEnded
        if AudioChunk.is_type(frame.type):
            with _parsing():
                chunk = AudioChunk.from_event(frame)
                if chunk.width not in (1, 2, 3, 4) or len(chunk.audio) % (chunk.width * chunk.channels):
                    raise InvalidRequestError("an audio-chunk must hold whole samples of 1 to 4 bytes")
                chunk = self._converter.convert(chunk)
                if chunk.rate != self.reader.rate:
                    self.session.feed(self.reader.drain())
                    self.reader = PcmReader(rate=chunk.rate)
            await self.feed(chunk.audio)

    async def on_refusal(self, error: Exception) -> None:
        raise error

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Update):
            self._text += event.text
            # Each chunk replaces the one before, so a client that is not reading misses nothing.
            if (text := (self._text + event.tail).strip()) and self._client.is_reading:
                await self._client.send(TranscriptChunk(text))

    async def finalize(self) -> None:
        await self.flush()
        transcript = await self.take_transcript()
        await self._client.send(Transcript(transcript.text, self._request.context, transcript.language))
        await self._client.send(TranscriptStop())
