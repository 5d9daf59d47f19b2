"""What the engine is working on, in memory that outlasts it, so that a crash or a hang can be traced."""

import mmap
import os
import struct
import tempfile
from collections.abc import Sequence

from stapes.engine.metrics.stats import STATS_BYTES, Stats

_HEAD = struct.Struct("qq")  # how many entries have been made, and how many ids the last one has
_MOST_IDS = 4096
_STATS_START = _HEAD.size + 8 * _MOST_IDS
_BYTES = _STATS_START + STATS_BYTES
# In place of a request's id. That may take any time.
WRITING_PROFILE = -1


def new_journal_file() -> int:
    if hasattr(os, "memfd_create"):  # It needs no room on a disk that uploads may have filled.
        descriptor = os.memfd_create("stapes-journal")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _BYTES)
    return descriptor


class SharedState:
    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, _BYTES)
        self.stats = Stats(memoryview(self._memory)[_STATS_START:])

    def note(self, ids: Sequence[int]) -> None:
        ids = ids[:_MOST_IDS]
        struct.pack_into(f"qq{len(ids)}q", self._memory, 0, self.entries + 1, len(ids), *ids)

    @property
    def entries(self) -> int:
        return int(_HEAD.unpack_from(self._memory)[0])

    @property
    def ids(self) -> tuple[int, ...]:
        return struct.unpack_from(f"{_HEAD.unpack_from(self._memory)[1]}q", self._memory, _HEAD.size)
