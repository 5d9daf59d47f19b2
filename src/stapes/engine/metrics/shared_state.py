"""The engine's statistics and running requests, in memory that it shares with its supervisor.

The memory outlasts the engine's process, so a crash or a hang can be traced to the requests that caused it.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Sequence

from stapes.engine.metrics.stats import STATS_BYTES, Stats

_HEADER = struct.Struct("qq")  # the heartbeat, and how many ids follow
_MAX_IDS = 4096  # A larger batch has only its first requests noted.
_STATS_START = _HEADER.size + 8 * _MAX_IDS
_BYTES = _STATS_START + STATS_BYTES

# Stands among the running ids while a profile is written. That may take any time, and is not a hang.
WRITING_PROFILE = -1


def new_shared_state_file() -> int:
    """The descriptor of a nameless file that can hold a `SharedState`."""
    if hasattr(os, "memfd_create"):  # It needs no room on a disk that uploads may have filled.
        descriptor = os.memfd_create("stapes-state")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _BYTES)
    return descriptor


class SharedState:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a file's descriptor, it is shared only within this process."""
        self._memory = mmap.mmap(descriptor, _BYTES)
        self.stats = Stats(memoryview(self._memory)[_STATS_START:])

    def set_running(self, ids: Sequence[int]) -> None:
        """Note the requests that the engine is about to work on, and advance the heartbeat."""
        ids = ids[:_MAX_IDS]
        struct.pack_into(f"qq{len(ids)}q", self._memory, 0, self.heartbeat + 1, len(ids), *ids)

    @property
    def heartbeat(self) -> int:
        """A count that stands still while the engine is idle or hung."""
        return int(_HEADER.unpack_from(self._memory)[0])

    @property
    def running(self) -> tuple[int, ...]:
        count = _HEADER.unpack_from(self._memory)[1]
        return struct.unpack_from(f"{count}q", self._memory, _HEADER.size)
