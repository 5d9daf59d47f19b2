"""Transcribing many files on this machine, without Ray."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stapes.cluster.batch import transcribe_task
from stapes.cluster.rows import Row
from stapes.cluster.tasks import Task
from stapes.config.engine import EngineSettings
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.registry import open_model
from stapes.server.state import ServerState, open_state
from stapes.speech.options import make_options
from stapes.utils.tasks import cancel_and_wait

# Files wait decoded in TMPDIR. So beyond a few, no more are opened once they have this many bytes together.
_MIN_OPEN_FILES, _MAX_OPEN_BYTES = 3, 128 << 20


def transcribe_here(
    tasks: list[Task], settings: EngineSettings, options: dict[str, Any], save: Callable[[list[Row]], None]
) -> None:
    """Call `save` with rows as they are finished. SIGTERM interrupts this as Ctrl-C does.

    The engine and the decoders are processes, as in a server, so that no recording can end the run.
    """
    settings, family = open_model(settings)
    server = ServerOptions()
    engine = AsyncEngine(settings, server.limits.step_timeout)

    async def run() -> None:
        async with open_state(engine, family, settings, server) as state:
            state.registry.default.transcriber.check(make_options(**options))
            await engine.start()
            await _transcribe_all(state, tasks, save)

    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        asyncio.run(run())
    finally:
        signal.signal(signal.SIGTERM, previous)
        engine.wait()


async def _transcribe_all(state: ServerState, tasks: list[Task], save: Callable[[list[Row]], None]) -> None:
    max_files = 2 * state.registry.default.transcriber.recognizer.full_batch_size
    waiting = tasks[::-1]
    running: dict[asyncio.Task[Row], int] = {}  # each with its file's size
    try:
        while waiting or running:
            while waiting and len(running) < max_files:
                if len(running) >= _MIN_OPEN_FILES and sum(running.values()) > _MAX_OPEN_BYTES:
                    break
                task = waiting.pop()
                running[asyncio.create_task(transcribe_task(state, task))] = _size_of(task)
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            running = {work: size for work, size in running.items() if work not in done}
            await asyncio.to_thread(save, [work.result() for work in done])
    finally:
        await cancel_and_wait(running)


def _size_of(task: Task) -> int:
    with suppress(OSError, ValueError):  # Its row will say so.
        return os.path.getsize(task.path or "")
    return 0
