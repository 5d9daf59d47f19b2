"""The connection to one engine, from its start to its end."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from stapes.engine.hosts import Host
from stapes.engine.journal import WRITING_PROFILE
from stapes.engine.messages import CannotStart, Message, Ready
from stapes.engine.wire import HEADER_BYTES, frame, parse
from stapes.errors import StartupError

_LOOKS_PER_TIMEOUT = 20


class Link:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._writer: asyncio.StreamWriter | None = None
        self._hung_for: float | None = None

    async def open(self) -> Ready:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self.host.connection)
        greeting = await self.receive()
        if not greeting:
            raise StartupError(f"the engine died while loading: {await self.cause_of_death()}")
        if isinstance(greeting[0], CannotStart):
            raise StartupError(greeting[0].reason)
        assert isinstance(greeting[0], Ready)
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
