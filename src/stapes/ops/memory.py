"""Memory for weights and the KV cache, on huge pages where the system has them."""

import ctypes
import mmap
import sys
import threading
from contextlib import suppress

import torch
from torch import Tensor

# How much an arena maps at a time. What it has not handed out takes up no memory.
_SLAB_BYTES = 64 << 20
ALIGNMENT_BYTES = 64  # a cache line
_LIBC = ctypes.CDLL(None)  # Unlike mmap's own `madvise`, its calls let go of the interpreter lock.
_MADV_POPULATE_WRITE = 23
_PIECE_BYTES = 4 << 20
_FAULT_DELAY_SECONDS = 0.2  # about as long as the warm-up, which should have the cores to itself


def reserve_bytes(size: int) -> Tensor:
    """Map `size` zero bytes, which take up memory only once they are touched."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.int8)


def fault_in_soon(tensor: Tensor) -> None:
    """Have Linux find memory for a tensor in a moment, on another thread. It may be used meanwhile.

    In some virtual machines, the first use of a megabyte takes milliseconds.
    """

    def fault_in() -> None:
        start, stop = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
        # In pieces, as other threads cannot map memory during a call.
        for piece in range(start, stop, _PIECE_BYTES):
            size = min(_PIECE_BYTES, stop - piece)
            _LIBC.madvise(ctypes.c_void_p(piece), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)

    if sys.platform == "linux":
        timer = threading.Timer(_FAULT_DELAY_SECONDS, fault_in)
        timer.daemon = True
        timer.start()


class Arena:
    """Lays small arrays end to end, so that they share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8)

    def take(self, size: int) -> Tensor:
        aligned = -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if aligned > len(self._free):
            self._free = reserve_bytes(max(aligned, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[aligned:]
        return taken
