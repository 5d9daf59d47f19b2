"""The requests that wait to be admitted, in the order of their turns."""

from collections import deque
from collections.abc import Collection
from typing import Generic, Protocol, TypeVar

from stapes.engine.messages import ModelRequest
from stapes.utils.priority import Turns


class _Waiter(Protocol):
    @property
    def request(self) -> ModelRequest: ...


T = TypeVar("T", bound=_Waiter)


class WaitingLine(Generic[T]):
    """The most urgent go first. Within a priority, groups take turns, so no recording holds up the others."""

    def __init__(self) -> None:
        self._queues: dict[int, dict[int, deque[T]]] = {}  # by priority, then by group
        self._turns = Turns()

    def __bool__(self) -> bool:
        return bool(self._queues)

    @property
    def priorities(self) -> Collection[int]:
        return self._queues.keys()

    def add(self, waiter: T) -> None:
        groups = self._queues.setdefault(waiter.request.priority, {})
        groups.setdefault(waiter.request.group, deque()).append(waiter)

    def put_back(self, waiter: T) -> None:
        """Make it the first of its priority."""
        request = waiter.request
        groups = self._queues.get(request.priority, {})
        queue = groups.pop(request.group, deque())
        queue.appendleft(waiter)
        self._queues[request.priority] = {request.group: queue, **groups}

    def remove(self, waiter: T) -> None:
        request = waiter.request
        groups = self._queues[request.priority]
        groups[request.group].remove(waiter)
        if not groups[request.group]:
            del groups[request.group]
        if not groups:
            del self._queues[request.priority]

    def peek(self, running: Collection[int]) -> T:
        """The next to be admitted. A priority that is `running` is not starving, and gets no extra turn."""
        groups = self._queues[self._turns.peek(self._contenders(running))]
        return next(iter(groups.values()))[0]

    def pop(self, running: Collection[int]) -> T:
        waiter = self.peek(running)
        self._turns.take(self._contenders(running))
        groups, group = self._queues[waiter.request.priority], waiter.request.group
        groups[group] = groups.pop(group)  # It goes to the back of the line.
        self.remove(waiter)
        return waiter

    def _contenders(self, running: Collection[int]) -> list[int]:
        return [min(self._queues), *(priority for priority in self._queues if priority not in running)]
