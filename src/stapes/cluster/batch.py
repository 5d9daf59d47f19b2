"""Transcribing many files on Ray Data."""

import asyncio
import json
import logging
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from stapes.audio.containers.source import open_file
from stapes.cluster.fingerprints import fingerprint_of
from stapes.cluster.rows import Row, row_of
from stapes.cluster.tasks import Task, in_groups
from stapes.cluster.workers import WorkerSpec, running_service
from stapes.config.server import ServerOptions
from stapes.errors import StapesError
from stapes.speech.options import make_options

log = logging.getLogger(__name__)

T = TypeVar("T")

# So that a worker's batch stays full while one group ends and Ray hands it the next.
_GROUPS_AT_ONCE = 4


class TranscriptionWorker:
    """One worker. It answers a group of tasks with their rows, or with why it cannot do any."""

    def __init__(self, spec: WorkerSpec, options: dict[str, Any]) -> None:
        self._loop, self._stack, self._failure = asyncio.new_event_loop(), AsyncExitStack(), ""
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            self._service = self._wait_for(
                self._stack.enter_async_context(running_service(spec, ServerOptions()))
            )
            self._service.registry.default.transcriber.check(make_options(**options))
        except StapesError as error:  # Raised here, it would reach the user inside pages of Ray's own.
            self._failure = str(error)

    def __call__(self, group: dict[str, str]) -> dict[str, str]:
        tasks = [] if self._failure else [Task(**fields) for fields in json.loads(group["tasks"])]
        return {"rows": json.dumps(self._wait_for(self._rows(tasks))), "failure": self._failure}

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _rows(self, tasks: list[Task]) -> list[Row]:
        return await asyncio.gather(*map(self._row, tasks))

    async def _row(self, task: Task) -> Row:
        try:
            options, path = make_options(**task.options), task.path or ""
            self._service.registry.default.transcriber.check(options)
            # Before it is decoded, so that old text can never pass for that of a newer recording.
            fingerprint = await asyncio.to_thread(fingerprint_of, path)
            with await asyncio.to_thread(open_file, path) as file:
                recording = await self._service.decoders.decode(
                    file, separate=options.channels == "separate", track=options.track
                )
            with recording:
                transcript = await self._service.registry.default.transcriber.transcribe(recording, options)
            return row_of(task, transcript, fingerprint)
        except Exception as error:
            if not isinstance(error, StapesError):
                log.exception("A recording failed unexpectedly")
            return row_of(task, str(error) or repr(error))


def transcribe_all(
    tasks: list[Task], spec: WorkerSpec, options: dict[str, Any], workers: int | None
) -> Iterator[list[Row]]:
    """Rows as they are finished. Ray runs the groups of a worker that dies again."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    workers = min(workers or max(spec.fitting, 1), len(tasks))
    most = max(min(2 * spec.busy_at, len(tasks) // workers) // _GROUPS_AT_ONCE, 1)
    groups = [{"tasks": json.dumps([vars(task) for task in group])} for group in in_groups(tasks, most)]
    answers = ray.data.from_items(groups, override_num_blocks=len(groups)).map(
        TranscriptionWorker,
        fn_constructor_args=(spec, options),
        num_cpus=spec.cpus,
        num_gpus=spec.gpus,
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=workers,
            max_size=workers,
            max_tasks_in_flight_per_actor=_GROUPS_AT_ONCE,
            max_concurrent_calls_per_actor=_GROUPS_AT_ONCE,
            enable_true_multi_threading=True,
        ),
    )
    for batch in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for answer in batch.to_pylist():
            if answer["failure"]:
                raise StapesError(answer["failure"])
            yield json.loads(answer["rows"])
