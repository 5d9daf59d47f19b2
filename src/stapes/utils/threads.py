"""Work on a caller's data, kept off the event loop so that the server goes on answering."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TypeVar

T = TypeVar("T")

# Work on a larger input goes to a thread of its own, one at a time. It may need a hundred times the input's
# size for a moment, and small inputs must not wait for it.
_LARGE_INPUT_BYTES = 64 << 10
_LARGE_INPUT_EXECUTOR = ThreadPoolExecutor(1, thread_name_prefix="stapes-large-input")
# A smaller file is freed quickly enough on the calling thread.
_LARGE_FILE_BYTES = 16 << 20


async def off_loop(size: int, work: Callable[[], T]) -> T:
    """Run `work` on a thread. `size` is that of its input, in bytes."""
    executor = _LARGE_INPUT_EXECUTOR if size > _LARGE_INPUT_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)


def close_quickly(file: IO[bytes]) -> None:
    """Close a temporary file without blocking.

    Freeing an unnamed file of gigabytes takes seconds, and happens when its last descriptor is closed. So a
    duplicate descriptor is closed last, on a thread.
    """
    duplicate = None
    with suppress(OSError, ValueError):  # It is in memory, or closed already.
        if os.fstat(file.fileno()).st_size > _LARGE_FILE_BYTES:
            duplicate = os.dup(file.fileno())
    with suppress(OSError):  # A full disk: what is left to write is no longer wanted.
        file.close()
    if duplicate is not None:
        threading.Thread(target=os.close, args=[duplicate], name="stapes-close").start()
