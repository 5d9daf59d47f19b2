"""Who goes first: live audio, then short requests, then long recordings. Nobody waits for ever.

A priority is a whole number, and as in vLLM the lower one goes first.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

MAX_ASKED = 10**9
LIVE, SHORT, LONG = -4 * MAX_ASKED, 0, 1
_MAX_SHORT_SECONDS = 60
# Of so many turns, one goes to somebody who is passed over. More would slow them, and fewer the urgent.
_TURNS_PER_ROUND = 8


def priority_of(seconds: float, asked: int = 0) -> int:
    """The caller's own `priority` counts first, and the recording's length decides among equals."""
    return 2 * asked + (LONG if seconds > _MAX_SHORT_SECONDS else SHORT)


def kind_of(priority: int) -> int:
    """LIVE, SHORT or LONG, whatever the caller asked for."""
    return LIVE if priority == LIVE else priority % 2


class Turns:
    """Serves the most urgent priority, but gives a share to the others, one after another.

    It reads no clock, so the ranks of one model all decide alike.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._last_other = LIVE

    def peek(self, waiting: Collection[int]) -> int:
        first, *others = sorted(set(waiting))
        if not others or self._passes < _TURNS_PER_ROUND - 1:
            return first
        return next((priority for priority in others if priority > self._last_other), others[0])

    def take(self, waiting: Collection[int]) -> int:
        chosen = self.peek(waiting)
        if chosen != min(waiting):
            self._passes, self._last_other = 0, chosen
        else:
            self._passes = self._passes + 1 if chosen != max(waiting) else 0
        return chosen


class PrioritySemaphore:
    """An asyncio semaphore whose waiters take `Turns`."""

    def __init__(self, value: int) -> None:
        self._free = value
        self._waiters: dict[int, deque[asyncio.Future[None]]] = {}
        self._turns = Turns()

    async def acquire(self, priority: int) -> None:
        if self._free:
            self._free -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(priority, deque()).append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # Its turn had just come.
                self.release()
            raise

    def release(self) -> None:
        while self._waiters:
            priority = self._turns.take(self._waiters)
            waiter = self._waiters[priority].popleft()
            if not self._waiters[priority]:
                del self._waiters[priority]
            if not waiter.cancelled():
                waiter.set_result(None)
                return
        self._free += 1

    @asynccontextmanager
    async def held(self, priority: int) -> AsyncIterator[None]:
        await self.acquire(priority)
        try:
            yield
        finally:
            self.release()
