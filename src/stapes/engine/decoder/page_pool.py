"""Which pages are free, and which still hold a prompt's beginning that another may share."""

import heapq
from collections import Counter
from collections.abc import Iterable


class PagePool:
    def __init__(self, pages: int, most_idle: int) -> None:
        # A heap, so that low pages are reused and the rest of the pool stays untouched.
        self._free = list(range(pages))
        self._most_idle = most_idle
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # known pages that nobody uses, the longest unused first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._forget_oldest()
        taken = [heapq.heappop(self._free) for _ in range(count)]
        self._users.update(taken)
        return taken

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """The pages for as many of the first `keys` as are known."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            self._idle.pop(page, None)
            pages.append(page)
        self._users.update(pages)
        return pages

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def withdraw(self, pages: list[int]) -> None:
        """Make pages that are in use unknown again."""
        for page in pages:
            if page in self._key_of:
                del self._by_key[self._key_of.pop(page)]

    def release(self, pages: list[int]) -> None:
        # Last first: a page is of no use once one before it has been forgotten.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)
        while len(self._idle) > self._most_idle:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        page = next(iter(self._idle))
        del self._idle[page], self._by_key[self._key_of.pop(page)]
        heapq.heappush(self._free, page)
