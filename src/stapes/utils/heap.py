"""Settings of the C library's allocator and of Python's collector."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Larger blocks get a mapping of their own. This is the highest value that glibc documents.
_MMAP_THRESHOLD_BYTES = 32 << 20
# Allocations between two collections. A higher number trades memory for time.
_RARE_GC_THRESHOLD = 50_000


def return_freed_memory() -> None:
    """Give the heap's free memory back to the system.

    glibc seldom reuses a freed aligned block, so loading would otherwise hold on to every layer's scratch
    space.
    """
    with suppress(AttributeError):  # Another C library.
        _LIBC.malloc_trim(0)


def keep_freed_memory(max_bytes: int) -> None:
    """Have the heap keep up to `max_bytes` of freed memory for reuse.

    By default glibc unmaps each large array, and the next one pays to fault its memory in again.
    """
    with suppress(AttributeError):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, max_bytes)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Run the garbage collector rarely within the block.

    Importing PyTorch makes little garbage, yet a sixth of its time goes to looking for some.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_RARE_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
