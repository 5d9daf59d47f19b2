"""The socket between an engine and its client. Each frame is a length, then a list of messages in msgpack."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import IO, Any, get_args

from msgspec import msgpack

from stapes.engine.client.process import Host
from stapes.engine.messages import CannotStart, EngineInfo, Message
from stapes.engine.metrics.shared_state import WRITING_PROFILE
from stapes.engine.sampling import Sampling
from stapes.errors import StartupError
from stapes.models.prompt import Part

HEADER_BYTES = 4

# msgspec cannot tell dataclasses apart in a union, so each travels as an extension value with its number.
# They are dataclasses, not its own structs, so that the engine can run where it is not installed.
_KINDS = [*get_args(Message), *get_args(Part), Sampling]
_TUPLE, _TUPLES = len(_KINDS), len(_KINDS) + 1


def frame(messages: Sequence[Message]) -> bytes:
    body = msgpack.encode(_tagged(list(messages)))
    return len(body).to_bytes(HEADER_BYTES) + body


def parse(body: bytes) -> list[Message]:
    messages: list[Message] = msgpack.decode(body, ext_hook=_untagged)
    return messages


def read_frame(stream: IO[bytes]) -> list[Message]:
    """Empty once the other side has gone."""
    body = stream.read(size := int.from_bytes(stream.read(HEADER_BYTES)))
    return parse(body) if body and len(body) == size else []


def _tagged(value: Any) -> Any:
    if is_dataclass(value):
        contents = [_tagged(getattr(value, field.name)) for field in fields(value)]
        return msgpack.Ext(_KINDS.index(type(value)), msgpack.encode(contents))
    if isinstance(value, tuple):
        return msgpack.Ext(
            _TUPLES if value and isinstance(value[0], tuple) else _TUPLE, msgpack.encode(value)
        )
    return [_tagged(item) for item in value] if isinstance(value, list) else value


def _untagged(code: int, data: memoryview) -> Any:
    contents = msgpack.decode(data, ext_hook=_untagged)
    if code == _TUPLES:
        return tuple(map(tuple, contents))
    return tuple(contents) if code == _TUPLE else _KINDS[code](*contents)


_LOOKS_PER_TIMEOUT = 20


class Transport:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._writer: asyncio.StreamWriter | None = None
        self._hung_for: float | None = None

    async def open(self) -> EngineInfo:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self.host.connection)
        greeting = await self.receive()
        if not greeting:
            raise StartupError(f"the engine died while loading: {await self.cause_of_death()}")
        if isinstance(greeting[0], CannotStart):
            raise StartupError(greeting[0].reason)
        assert isinstance(greeting[0], EngineInfo)
        return greeting[0]

    def send(self, message: Message) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(frame([message]))

    async def receive(self) -> list[Message]:
        """Empty once the engine has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            return parse(await self._reader.readexactly(size))
        except (EOFError, ConnectionError):
            return []

    async def end_if_hung(self, has_work: Callable[[], bool], seconds: float) -> None:
        """It counts its looks and not the clock, so that a machine that was paused is not taken for hung."""
        entries, looks = self.host.journal.entries, 0
        while looks < _LOOKS_PER_TIMEOUT:
            await asyncio.sleep(seconds / _LOOKS_PER_TIMEOUT)
            before, entries = entries, self.host.journal.entries
            # A step goes on even if all of its requests have been cancelled.
            running = self.host.journal.ids
            is_due = (has_work() or running) and WRITING_PROFILE not in running
            looks = looks + 1 if entries == before and is_due else 0
        self._hung_for = seconds
        self.host.kill()

    def close(self) -> None:
        with suppress(OSError):  # The transport closes the socket only on the loop's next turn.
            self.host.connection.shutdown(socket.SHUT_RDWR)
        if self._writer is not None:
            self._writer.transport.abort()
        else:
            self.host.connection.close()

    async def cause_of_death(self) -> str:
        self.close()
        try:
            ending = await asyncio.to_thread(self.host.wait)
        except RuntimeError:  # There is no memory for another thread.
            ending = self.host.wait()
        return f"it hung for {self._hung_for:.3g} s (--step-timeout)" if self._hung_for else ending
