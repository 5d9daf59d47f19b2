"""Transcribing many files on Ray Data."""

import asyncio
import json
import logging
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from stapes.cluster.rows import Row
from stapes.cluster.runner import TaskRunner
from stapes.cluster.tasks import Task, group_tasks
from stapes.cluster.workers import WorkerSpec, open_worker
from stapes.config.server import ServerOptions
from stapes.errors import StapesError
from stapes.speech.options import make_options

T = TypeVar("T")

# A worker runs so many groups of tasks at once, so that its batch stays full while one group ends and Ray
# hands it the next.
_GROUPS_PER_WORKER = 4
# The tasks that a worker holds, as a multiple of those that keep it busy.
_OVERSUBSCRIPTION = 2


class TranscriptionWorker:
    """A Ray Data actor. For each group of tasks it returns their rows, or why it could not start."""

    def __init__(self, spec: WorkerSpec, options: dict[str, Any]) -> None:
        self._loop, self._stack, self._failure = asyncio.new_event_loop(), AsyncExitStack(), ""
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            state = self._wait_for(self._stack.enter_async_context(open_worker(spec, ServerOptions())))
            self._runner = TaskRunner(state.registry.default.transcriber, state.decoders)
            state.registry.default.transcriber.check(make_options(**options))
        except StapesError as error:  # Raised here, it would reach the user inside pages of Ray's own.
            self._failure = str(error)

    def __call__(self, group: dict[str, str]) -> dict[str, str]:
        tasks = [] if self._failure else [Task(**fields) for fields in json.loads(group["tasks"])]
        return {"rows": json.dumps(self._wait_for(self._transcribe_group(tasks))), "failure": self._failure}

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _transcribe_group(self, tasks: list[Task]) -> list[Row]:
        return await asyncio.gather(*(self._runner.run(task) for task in tasks))


def transcribe_all(
    tasks: list[Task], spec: WorkerSpec, options: dict[str, Any], workers: int | None
) -> Iterator[list[Row]]:
    """Yield each group's rows as they are finished. If a worker dies, Ray runs its groups again."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    workers = min(workers or max(spec.num_fitting, 1), len(tasks))
    tasks_per_worker = min(_OVERSUBSCRIPTION * spec.target_concurrency, len(tasks) // workers)
    group_size = max(tasks_per_worker // _GROUPS_PER_WORKER, 1)
    groups = [
        {"tasks": json.dumps([vars(task) for task in group])} for group in group_tasks(tasks, group_size)
    ]
    results = ray.data.from_items(groups, override_num_blocks=len(groups)).map(
        TranscriptionWorker,
        fn_constructor_args=(spec, options),
        num_cpus=spec.cpus,
        num_gpus=spec.gpus,
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=workers,
            max_size=workers,
            max_tasks_in_flight_per_actor=_GROUPS_PER_WORKER,
            max_concurrent_calls_per_actor=_GROUPS_PER_WORKER,
            enable_true_multi_threading=True,
        ),
    )
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in batch.to_pylist():
            if result["failure"]:
                raise StapesError(result["failure"])
            yield json.loads(result["rows"])
