"""Running the stored jobs: a few at a time, each from its last finished window."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from msgspec import msgpack

from stapes.audio.decoder_pool import DecoderCrashError, DecoderPool
from stapes.audio.recording import SAMPLE_RATE
from stapes.config.limits import Budget, Share
from stapes.errors import UnavailableError
from stapes.server.errors import error_body
from stapes.server.jobs.results import finished_windows, text_so_far
from stapes.server.jobs.store import Job, JobStore
from stapes.server.protocol.jobs import JobRequest
from stapes.server.registry import ModelRegistry
from stapes.server.request_context import request_id
from stapes.server.transcribing import Upload, open_upload
from stapes.speech.transcription.journal import FinishedWindow
from stapes.speech.transcription.transcriber import OnProgress
from stapes.utils.tasks import cancel_and_wait

log = logging.getLogger(__name__)

T = TypeVar("T")

# Each holds its decoded audio in TMPDIR. One long job fills the batches, so more only let short ones pass it.
_USUAL_RUNNING = 4
_MAX_RUNNING = 16  # with those that would otherwise wait for another key, another model or a lower priority
_POLL_SECONDS = 1  # for what other servers add, cancel or leave behind
_RETRY_SECONDS = 10  # after a fault that is not the job's
_PASSING_FAULTS = (UnavailableError, OSError, MemoryError)
_MAX_PROGRESS = 0.99  # until the result is stored
_MIN_GAIN = 1e-6  # of progress; less is an error of rounding


class Jobs:
    """Runs the jobs of the models that this server offers, from `start` until `stop`."""

    def __init__(
        self, store: JobStore, registry: ModelRegistry, decoders: DecoderPool, budget: Budget
    ) -> None:
        self.store = store
        self._registry, self._decoders, self._budget = registry, decoders, budget
        self.models = {entry.full_name: entry for entry in registry.entries}
        # Threads of their own, so that a slow disk holds up no other request.
        self._threads = ThreadPoolExecutor(8, "stapes-jobs")
        self._running: dict[int, tuple[Job, asyncio.Task[None]]] = {}  # by the job's number
        self._last_starts: dict[str, float] = {}  # by owner
        self._retry_times: dict[int, float] = {}
        self._changed = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None

    async def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run one of the store's methods on a thread."""
        work = partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def start(self) -> None:
        self._loop = asyncio.create_task(self._dispatch())

    def wake(self) -> None:
        self._changed.set()

    async def stop(self) -> None:
        """Leave the running jobs for the next start, or for another server."""
        await cancel_and_wait([*filter(None, [self._loop]), *(task for _, task in self._running.values())])

    async def close(self) -> None:
        await self.stop()
        await asyncio.to_thread(self._threads.shutdown)
        self.store.close()

    async def delete(self, job: Job) -> None:
        await self.call(self.store.delete, job)
        await self._cancel(job)

    async def stop_early(self, job: Job) -> None:
        """End an unfinished job, with the text so far as its result."""
        if so_far := await self.call(text_so_far, self.store, job):
            await self.call(self.store.complete, job, so_far.as_stopped(), "stopped")
            await self._cancel(job)

    async def _cancel(self, job: Job) -> None:
        if job.number in self._running:
            await cancel_and_wait([self._running[job.number][1]])

    async def _dispatch(self) -> None:
        is_tidy = False
        while True:
            self._changed.clear()
            try:
                is_tidy = is_tidy or await self.call(self.store.remove_strays)
                await self.call(self.store.remove_expired)
                for number, (_, task) in list(self._running.items()):
                    if not (task.cancelling() or await self.call(self.store.is_unfinished, number)):
                        task.cancel()
                await self._start_jobs()
            except (UnavailableError, OSError) as error:
                log.error("Jobs cannot be run for now: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait()

    async def _start_jobs(self) -> None:
        now = time.monotonic()
        self._retry_times = {number: due for number, due in self._retry_times.items() if due > now}
        skipped = set(self._retry_times)
        while len(self._running) < _MAX_RUNNING:
            firsts = await self.call(self.store.first_jobs, self.models, {*skipped, *self._running})
            if not (allowed := list(filter(self._may_start, firsts))):
                return
            job = min(
                allowed, key=lambda job: (self._last_starts.get(job.owner, 0), job.priority, job.number)
            )
            if (lock := await self.call(self.store.claim, job)) is None:
                skipped.add(job.number)
                continue
            task = asyncio.create_task(self._run(job))
            self._running[job.number], self._last_starts[job.owner] = (job, task), time.monotonic()
            task.add_done_callback(partial(self._release, job, lock))

    def _may_start(self, job: Job) -> bool:
        return len(self._running) < _USUAL_RUNNING or not any(
            (other.owner, other.model) == (job.owner, job.model) and other.priority <= job.priority
            for other, _ in self._running.values()
        )

    def _release(self, job: Job, lock: BinaryIO, task: asyncio.Task[None]) -> None:
        lock.close()
        del self._running[job.number]
        self.wake()

    async def _run(self, job: Job) -> None:
        request_id.set(job.id)
        try:
            await self._run_to_its_end(job)
            return
        except _PASSING_FAULTS as error:
            log.warning("%s will be tried again: %s", job.id, error)
            self._retry_times[job.number] = time.monotonic() + _RETRY_SECONDS
        except asyncio.CancelledError:
            pass
        with suppress(UnavailableError):
            await self.call(self.store.set_status, job, "queued")

    async def _run_to_its_end(self, job: Job) -> None:
        try:
            with suppress(DecoderCrashError):  # The decoder may have been killed just before the server.
                return await self._transcribe(job)
            await self._transcribe(job)
        except _PASSING_FAULTS:
            raise
        except Exception as error:
            await self.call(self.store.fail, job, error_body(error)["error"])

    async def _transcribe(self, job: Job) -> None:
        if (form := await self.call(self.store.form, job)) is None:  # It has just been cancelled.
            return
        with open(self.store.audio_path(job), "rb") as audio, Share(self._budget) as share:
            params = await self.call(lambda: JobRequest.parse(form | {"file": audio}).to_params())
            async with (
                self._registry.use(self.models[job.model]) as model,
                open_upload(params, model.transcriber, self._decoders, share) as upload,
                self._reporting(job, upload) as on_progress,
            ):
                if audio_track := upload.recording.audio_track:
                    await self.call(self.store.set_audio_track, job, audio_track)
                transcript = await upload.transcribe(on_progress, _Journal(self, job))
            await self.call(self.store.complete, job, transcript)

    @asynccontextmanager
    async def _reporting(self, job: Job, upload: Upload) -> AsyncIterator[OnProgress]:
        """Stores the job's progress, and when it should end if it keeps the pace of this run."""
        duration, recognizer = upload.recording.duration, upload.transcriber.recognizer
        windows_at_once = 1 if upload.options.condition_on_previous_text else recognizer.full_batch_size
        seconds_at_once = windows_at_once * recognizer.capabilities.max_window_samples / SAMPLE_RATE
        start, seconds_done, changed = time.time(), 0.0, asyncio.Event()

        def on_progress(seconds: float, _: float) -> None:
            nonlocal seconds_done
            seconds_done += seconds
            changed.set()

        async def report() -> None:
            while True:
                changed.clear()
                progress, now = seconds_done / duration if duration else 0, time.time()
                gained = progress - job.progress  # An earlier run's windows take no time.
                end = None
                if gained > _MIN_GAIN and progress < _MAX_PROGRESS:
                    # The windows under way count as half done, or the first estimates would be far too long.
                    begun = min(seconds_at_once / duration, 1 - progress) / 2
                    end = now + (now - start) * (1 - progress - begun) / (gained + begun)
                with suppress(UnavailableError):  # Saving the next window meets the same fault.
                    await self.call(self.store.set_progress, job, duration, min(progress, _MAX_PROGRESS), end)
                await changed.wait()

        task = asyncio.create_task(report())
        try:
            yield on_progress
        finally:
            await cancel_and_wait([task])


class _Journal:
    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs, self._job = jobs, job

    async def load(self, channel: int) -> list[FinishedWindow]:
        return (await self._jobs.call(finished_windows, self._jobs.store, self._job)).get(channel, [])

    async def save(self, channel: int, index: int, window: FinishedWindow) -> None:
        await self._jobs.call(self._jobs.store.save_window, self._job, channel, index, msgpack.encode(window))
