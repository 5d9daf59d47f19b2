"""Transcribing many files on this machine, without Ray."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Protocol

from stapes.audio.decoder_pool import pool_for
from stapes.cluster.rows import Row
from stapes.cluster.runner import TaskRunner
from stapes.cluster.tasks import Task
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.registry import open_model
from stapes.speech.options import make_options
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.transcription.transcriber import Transcriber
from stapes.utils.tasks import cancel_and_wait

# Rows are made durable together, at most so often. After a kill, those of the last moment are done again.
_SAVE_INTERVAL_SECONDS = 0.5


class ProgressListener(Protocol):
    def start(self) -> None:
        """The model has loaded."""

    def advance(self, seconds: float, duration: float) -> None:
        """So many more seconds are done, of a recording that lasts `duration`."""


def transcribe_here(
    tasks: list[Task],
    settings: EngineSettings,
    options: dict[str, Any],
    save: Callable[[list[Row]], None],
    progress: ProgressListener,
) -> None:
    """Call `save` with rows as they are finished. SIGTERM interrupts this as Ctrl-C does.

    The engine and the decoders are processes, as in a server, so that no recording can end the run.
    """
    settings, family = open_model(settings)
    limits = RequestLimits()
    engine = AsyncEngine(settings, limits.step_timeout)

    async def run() -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(engine.close)
            transcriber = Transcriber(make_recognizer(engine, family), EngineSpeakerModels(engine, settings))
            transcriber.check(make_options(**options))
            stack.push_async_callback((decoders := pool_for(settings, limits)).close)
            await decoders.start()
            await engine.start()
            progress.start()
            runner = TaskRunner(transcriber, decoders, progress.advance)
            await _run_all(runner, tasks, transcriber.recognizer.max_requests, save)

    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        asyncio.run(run())
    finally:
        signal.signal(signal.SIGTERM, previous)
        engine.wait()


async def _run_all(
    runner: TaskRunner, tasks: list[Task], at_once: int, save: Callable[[list[Row]], None]
) -> None:
    """Rows are saved beside the work, so the engine never waits for the disk."""
    waiting = iter(tasks)
    finished: list[Row] = []

    async def work() -> None:
        for task in waiting:
            finished.append(await runner.run(task))

    workers = {asyncio.create_task(work()) for _ in range(at_once)}
    try:
        while workers:
            ended, workers = await asyncio.wait(workers, timeout=_SAVE_INTERVAL_SECONDS)
            for worker in ended:
                worker.result()
            if rows := finished.copy():
                finished.clear()
                await asyncio.to_thread(save, rows)
    finally:
        await cancel_and_wait(workers)
