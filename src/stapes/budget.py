"""The memory that requests hold outside the engine, counted before it is taken."""

import math
import threading
from typing import Self

from stapes.errors import UnavailableError
from stapes.limits import RequestLimits

# Three words, each with its tokens and times, and the same again as a reply.
TRANSCRIPT_BYTES_PER_SECOND = 2048

# Small requests and replies that have begun may go this far past the limit, so that one large request can
# neither shut them out nor cut them off.
_RESERVE, _SMALL = 1.25, 1 / 32


class Budget:
    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self.held = 0
        self.lock = threading.Lock()


class Share:
    """One request's part of the budget, which it gives back at its end."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget(RequestLimits(max_buffer_bytes=math.inf))
        self._held = 0

    def take(self, size: int, *, begun: bool = False) -> None:
        limits = self._budget.limits
        what = "this request needs more memory than the limit of {} bytes; split it up"
        limits.check("max_buffer_bytes", self._held + size, what)
        favoured = begun or self._held + size <= _SMALL * limits.max_buffer_bytes
        with self._budget.lock:
            if self._budget.held + size > limits.max_buffer_bytes * (_RESERVE if favoured else 1):
                raise UnavailableError(
                    limits.describe("max_buffer_bytes", "other requests hold the {} bytes that all may share")
                )
            self._budget.held += size
            self._held += size

    def give_back(self, size: int) -> None:
        with self._budget.lock:
            self._budget.held -= size
            self._held -= size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._budget.lock:
            self._budget.held -= self._held
            # A thread that outlives its cancelled request may still take some.
            self._budget, self._held = Budget(self._budget.limits), 0
