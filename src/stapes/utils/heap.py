"""Settings of the C library's allocator and of Python's collector."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LIBC = ctypes.CDLL(None)


def return_freed_memory() -> None:
    """glibc seldom reuses a freed aligned block, so loading would otherwise hold every layer's scratch."""
    with suppress(AttributeError):  # Another C library.
        _LIBC.malloc_trim(0)


def keep_freed_memory(most_bytes: int) -> None:
    """By default glibc unmaps each large array, and the next pays to fault its memory in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):
        _LIBC.mallopt(mmap_threshold, 32 << 20)
        _LIBC.mallopt(trim_threshold, most_bytes)


def touch_heap(size: int) -> None:
    """After `keep_freed_memory`, so that the next arrays find their memory ready."""
    piece = 16 << 20  # A larger one would get a mapping of its own.
    held = [b"\1" * piece for _ in range(size // piece)]
    del held


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing PyTorch makes little garbage, yet a sixth of its time goes to looking for some."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
