"""Closing the connections that hold a descriptor or a reply, and do nothing."""

import asyncio
import resource
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

# A request holds its socket, its upload and its decoded audio.
_DESCRIPTORS_PER_CONNECTION, _SPARE_DESCRIPTORS = 3, 128
_MOST_DESCRIPTORS = 1 << 16
_LOOKS_PER_TIMEOUT = 4


def connection_room() -> int:
    """Raises this process's limit on open files as far as it goes, and says how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        soft = max(soft, wanted)
    return max((soft - _SPARE_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION, 2)


def watched_protocol(stall_timeout: float, room: int) -> type[H11Protocol]:
    """uvicorn waits for ever for a request's head, for the rest of a refused body and for a slow reader."""

    class Watched(H11Protocol):
        _stalled_looks = _unsent = 0
        _last_cycle: object = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._look_later()
            if len(self.connections) > room:
                # Requests may fill only part of the room, so there is always a connection without one.
                idle = (each for each in self.connections if isinstance(each, Watched) and not each._is_busy)
                stalest = max(idle, key=lambda each: (each is not self, each._stalled_looks))
                self.connections.discard(stalest)
                stalest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            self._next_look.cancel()
            super().connection_lost(exc)

        @property
        def _is_busy(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _look_later(self) -> None:
            self._next_look = self.loop.call_later(stall_timeout / _LOOKS_PER_TIMEOUT, self._look)

        def _look(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            if self.transport.is_closing() and not unsent:
                return
            is_busy = self._is_busy or self not in self.connections  # A WebSocket has its own idle limit.
            moved = unsent != self._unsent if unsent else is_busy or self.cycle is not self._last_cycle
            self._unsent, self._last_cycle = unsent, self.cycle
            self._stalled_looks = 0 if moved else self._stalled_looks + 1
            if self._stalled_looks < _LOOKS_PER_TIMEOUT:
                self._look_later()
            else:
                self.transport.abort()

    return Watched
