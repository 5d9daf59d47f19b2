"""The client's end of the socket to one engine, and the watchdog that kills the engine if it hangs."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from stapes.engine.messages import CannotStart, EngineInfo, Message
from stapes.engine.metrics.shared_state import WRITING_PROFILE
from stapes.engine.process import Host
from stapes.engine.serialization import HEADER_BYTES, decode_body, encode_frame
from stapes.errors import MEMORY_REMEDY, StartupError

# The watchdog counts its polls and not the clock, so that a machine that was paused is not taken for hung.
_POLLS_PER_TIMEOUT = 20


class Transport:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._writer: asyncio.StreamWriter | None = None
        self._hung_for: float | None = None

    async def open(self) -> EngineInfo:
        """Wait until the engine has loaded. Raises StartupError if it cannot."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self.host.connection)
        greeting = await self.receive()
        if not greeting:
            cause = await self.cause_of_death()
            remedy = f"; {MEMORY_REMEDY}" if "memory" in cause else ""
            raise StartupError(f"the engine died while loading: {cause}{remedy}")
        if isinstance(greeting[0], CannotStart):
            raise StartupError(greeting[0].reason)
        assert isinstance(greeting[0], EngineInfo)
        return greeting[0]

    def send(self, message: Message) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(encode_frame([message]))

    async def receive(self) -> list[Message]:
        """The next frame's messages. There are none once the engine has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            return decode_body(await self._reader.readexactly(size))
        except (EOFError, ConnectionError):
            return []

    async def kill_if_hung(self, has_work: Callable[[], bool], seconds: float) -> None:
        """Kill the engine once it has had work, and no heartbeat, for `seconds`."""
        state = self.host.shared_state
        heartbeat, stalled_polls = state.heartbeat, 0
        while stalled_polls < _POLLS_PER_TIMEOUT:
            await asyncio.sleep(seconds / _POLLS_PER_TIMEOUT)
            previous, heartbeat, running = heartbeat, state.heartbeat, state.running
            # A step goes on even if all of its requests have been aborted.
            should_beat = (has_work() or running) and WRITING_PROFILE not in running
            stalled_polls = stalled_polls + 1 if should_beat and heartbeat == previous else 0
        self._hung_for = seconds
        self.host.kill()

    def close(self) -> None:
        with suppress(OSError):  # asyncio closes the socket only on the loop's next iteration.
            self.host.connection.shutdown(socket.SHUT_RDWR)
        if self._writer is not None:
            self._writer.transport.abort()
        else:
            self.host.connection.close()

    async def cause_of_death(self) -> str:
        """Hang up, wait for the engine to end, and say how it did."""
        self.close()
        try:
            ending = await asyncio.to_thread(self.host.wait)
        except RuntimeError:  # There is no memory for another thread.
            ending = self.host.wait()
        return f"it hung for {self._hung_for:.3g} s (--step-timeout)" if self._hung_for else ending
