"""Where weights, the cache and activations live."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_LIBC = ctypes.CDLL(None)


def reserve_bytes(size: int) -> Tensor:
    """Zeros that take up memory only once touched, on huge pages where the system has them."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.int8)


def return_freed_memory() -> None:
    """glibc seldom reuses a freed aligned block, so loading would otherwise hold every layer's scratch."""
    with suppress(AttributeError):  # Another C library.
        _LIBC.malloc_trim(0)


def keep_freed_activations() -> None:
    """By default glibc unmaps them after each layer, and the next layer pays to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):
        _LIBC.mallopt(mmap_threshold, 32 << 20)
        _LIBC.mallopt(trim_threshold, 128 << 20)


class Arena:
    """Lays small arrays end to end, so that they share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8)

    def take(self, size: int) -> Tensor:
        aligned = -(-size // 64) * 64
        if aligned > len(self._free):
            self._free = reserve_bytes(max(aligned, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[aligned:]
        return taken
