"""The only module that uses what uvicorn does not document. tests/server/test_uvicorn_compat.py guards it.

uvicorn has no public hook for closing a stalled connection, or for letting WebSockets finish before a
shutdown. So this module extends `H11Protocol` and `Server`, and knows the wording of two log messages.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

# A stalled connection is closed at most a quarter of the timeout late.
_CHECKS_PER_TIMEOUT = 4
# How long a shutdown may take to notice that it has nothing more to wait for.
_DRAIN_POLL_SECONDS = 0.05

# Entered when a shutdown begins and left when it has ended. Its value tells whether the WebSockets are done.
Drain = Callable[[], AbstractAsyncContextManager[Callable[[], bool]]]


class DrainingServer(uvicorn.Server):
    """A server that waits for its WebSockets at a shutdown, where uvicorn would cut them off at once."""

    def __init__(self, config: uvicorn.Config, drain: Drain) -> None:
        super().__init__(config)
        self._drain = drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self.servers:
            listener.close()
        async with self._drain() as is_drained:
            while not (is_drained() or self.force_exit):  # A second Ctrl-C sets `force_exit`.
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await super().shutdown(sockets)


def limited_protocol(stall_timeout: float, max_connections: int) -> type[asyncio.Protocol]:
    """Returns an HTTP protocol that closes stalled connections, and an idle one when there are too many.

    uvicorn itself waits for ever for a request's head, for the rest of a refused body and for a slow reader.
    Each of these holds a file descriptor, and the last holds a reply too.
    """

    class LimitedProtocol(H11Protocol):
        _stalled_checks = _unsent_bytes = 0
        _last_cycle: object = None  # uvicorn makes a `cycle` for each request

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._schedule_check()
            if len(self.connections) > max_connections:
                self._evict_idle_connection()

        def connection_lost(self, exc: Exception | None) -> None:
            self._next_check.cancel()
            super().connection_lost(exc)

        @property
        def _has_request(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _evict_idle_connection(self) -> None:
            """Closes the connection that has been idle longest, or this new one if all others are busy."""
            idle = [
                other
                for other in self.connections
                if isinstance(other, LimitedProtocol) and other is not self and not other._has_request
            ]
            evicted = max(idle, key=lambda other: other._stalled_checks, default=self)
            self.connections.discard(evicted)
            evicted.transport.abort()

        def _schedule_check(self) -> None:
            self._next_check = self.loop.call_later(stall_timeout / _CHECKS_PER_TIMEOUT, self._check_progress)

        def _check_progress(self) -> None:
            unsent_bytes = self.transport.get_write_buffer_size()
            if self.transport.is_closing() and not unsent_bytes:
                return
            if unsent_bytes:
                has_progressed = unsent_bytes != self._unsent_bytes
            else:
                # An upgrade takes this protocol out of `connections`. A WebSocket has its own idle limit.
                is_websocket = self not in self.connections
                has_progressed = self._has_request or is_websocket or self.cycle is not self._last_cycle
            self._unsent_bytes, self._last_cycle = unsent_bytes, self.cycle
            self._stalled_checks = 0 if has_progressed else self._stalled_checks + 1
            if self._stalled_checks < _CHECKS_PER_TIMEOUT:
                self._schedule_check()
            else:
                self.transport.abort()

    return LimitedProtocol


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters uvicorn's log down to why a shutdown is waiting, and faults other than requests it cut off."""
    if record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError):
        return False
    # uvicorn says this of each WebSocket that is refused with a reason, so a foreign page could fill the log.
    if "without completing handshake" in str(record.msg):
        return False
    return record.levelno > logging.WARNING or str(record.msg).startswith("Waiting for")
