"""A small cache of encoder outputs, so that a retry at another temperature need not encode its clip again."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stapes.engine.messages import GenerateRequest
from stapes.models.prompt import Audio

if TYPE_CHECKING:
    from stapes.models.model import Encoded

_Key = tuple[int, int]  # a request's group and retry key


@dataclass(eq=False)
class CacheEntry:
    """Holds one clip's encoder output. The model runner reads and fills it."""

    cache: "EncoderCache"
    key: _Key
    clip: Audio
    encoded: "Encoded | None" = None
    nbytes: int = 0  # what it is charged, with the clip's samples
    users: int = 0  # the requests that hold it; it is not evicted while there are any

    def reserve(self, encoded_bytes: int) -> bool:
        """Make room for an output of this size. `encoded` may be set only if that succeeds."""
        return self.cache.charge(self, encoded_bytes + len(self.clip.pcm))


class EncoderCache:
    """An LRU cache that serves only the attempts at one window of one recording.

    A request finds an entry by its group and `retry_key`, and uses it if the samples and the folding are the
    same. So no audio is hashed, requests without a key cost nothing, and a clip that is sent twice is encoded
    twice. A request holds its entry from its arrival on, since a retry may queue behind many other windows.

    Only the order of requests decides what is kept, so all tensor-parallel ranks keep the same.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[_Key, CacheEntry] = {}  # the least recently released first
        self.nbytes = 0

    def acquire(self, request: GenerateRequest) -> CacheEntry | None:
        """The request's entry, which may still be empty, or None if it does without the cache."""
        if request.retry_key is None or len(request.clips) != 1:
            return None
        key, [clip] = (request.group, request.retry_key), request.clips
        entry = self._entries.get(key)
        if entry and entry.clip != clip:
            if entry.users:
                return None
            self._evict(entry)
        entry = self._entries.setdefault(key, CacheEntry(self, key, clip))
        entry.users += 1
        return entry

    def release(self, entry: CacheEntry) -> None:
        """Give up a request's hold. The entry becomes the most recently used, or goes if it is empty."""
        entry.users -= 1
        if entry.users or entry.encoded is not None:
            self._entries[entry.key] = self._entries.pop(entry.key)
        else:
            self._evict(entry)

    def charge(self, entry: CacheEntry, nbytes: int) -> bool:
        """Count `nbytes` for an entry, evicting idle ones as needed. False if even that leaves no room."""
        idle = [other for other in self._entries.values() if not other.users]
        needed = nbytes - entry.nbytes
        if self.nbytes - sum(other.nbytes for other in idle) + needed > self._max_bytes:
            return False
        while self.nbytes + needed > self._max_bytes:
            self._evict(idle.pop(0))
        self.nbytes += needed
        entry.nbytes = nbytes
        return True

    def _evict(self, entry: CacheEntry) -> None:
        self.nbytes -= entry.nbytes
        del self._entries[entry.key]
