"""The paged cache's bookkeeping: which pages are free, and which hold a prefix that prompts may share."""

import heapq
from collections import Counter
from collections.abc import Iterable


class PagePool:
    def __init__(self, pages: int, max_idle: int) -> None:
        """Up to `max_idle` published pages keep their content while nobody uses them."""
        # A heap, so that low pages are reused and the rest of the pool stays untouched.
        self._empty = list(range(pages))
        self._max_idle = max_idle
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # published pages that nobody uses, the longest unused first

    @property
    def num_free(self) -> int:
        """The pages that no sequence uses, whether empty or idle."""
        return len(self._empty) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        """Take `count` pages, evicting idle ones if there are too few empty ones."""
        while len(self._empty) < count:
            self._evict_oldest()
        pages = [heapq.heappop(self._empty) for _ in range(count)]
        self._users.update(pages)
        return pages

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """The pages for as many of the first `keys` as have been published."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            self._idle.pop(page, None)
            pages.append(page)
        self._users.update(pages)
        return pages

    def publish(self, key: bytes, page: int) -> None:
        """Let others share a page by its `key`, a digest of the prompt up to the page's end."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def unpublish(self, pages: list[int]) -> None:
        """Undo `publish` for pages that are in use."""
        for page in pages:
            if page in self._key_of:
                del self._by_key[self._key_of.pop(page)]

    def free(self, pages: list[int]) -> None:
        # Last first: a page is of no use once one before it has been evicted.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._empty, page)
        while len(self._idle) > self._max_idle:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        page = next(iter(self._idle))
        del self._idle[page], self._by_key[self._key_of.pop(page)]
        heapq.heappush(self._empty, page)
