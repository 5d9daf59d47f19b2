"""Memory for weights and the KV cache, on huge pages where the system has them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

# How much an arena maps at a time. What it has not handed out takes up no memory.
_SLAB_BYTES = 64 << 20
_ALIGNMENT_BYTES = 64  # a cache line


def reserve_bytes(size: int) -> Tensor:
    """Map `size` zero bytes, which take up memory only once they are touched."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.int8)


class Arena:
    """Lays small arrays end to end, so that they share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8)

    def take(self, size: int) -> Tensor:
        aligned = -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        if aligned > len(self._free):
            self._free = reserve_bytes(max(aligned, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[aligned:]
        return taken
