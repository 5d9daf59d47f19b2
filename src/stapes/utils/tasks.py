"""Ending asyncio tasks."""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks and wait for them, so that none goes on using something that is then closed."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def cancel_futures(futures: Iterable[Future[Any]]) -> None:
    """Cancel tasks that run on another thread's event loop."""
    for future in futures:
        with suppress(RuntimeError):  # The loop has been closed.
            future.cancel()
