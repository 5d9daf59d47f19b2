"""Work on a caller's data, kept off the event loop so that the server goes on answering."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TypeVar

T = TypeVar("T")

_LARGE_BYTES, _LARGE_FILE_BYTES = 1 << 16, 1 << 24
# One at a time: each may need a hundred times its size for a moment, and small ones must not wait for them.
_LARGE = ThreadPoolExecutor(1, thread_name_prefix="stapes-large-input")


async def off_loop(size: int, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_LARGE if size > _LARGE_BYTES else None, work)


def close_quickly(file: IO[bytes]) -> None:
    """Freeing an unnamed file of gigabytes takes seconds. That falls to its last descriptor, on a thread."""
    spare = None
    with suppress(OSError, ValueError):  # It is in memory, or closed already.
        if os.fstat(file.fileno()).st_size > _LARGE_FILE_BYTES:
            spare = os.dup(file.fileno())
    with suppress(OSError):  # A full disk: what is left to write is no longer wanted.
        file.close()
    if spare is not None:
        threading.Thread(target=os.close, args=[spare], name="stapes-close").start()
