"""PyTorch's profiler around the engine's steps, and a table of where the time went."""

import gzip
import logging
import os
import resource
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stapes.config.engine import EngineSettings, ProfilerSettings
from stapes.engine.messages import Failure, ProfileRequest, Rows
from stapes.engine.metrics.shared_state import WRITING_PROFILE, SharedState
from stapes.ops.group import Group
from stapes.ops.torch_compat import run_named
from stapes.utils.heap import return_freed_memory
from stapes.utils.resources import memory_limit

log = logging.getLogger(__name__)

# A profile is ended once it has taken this share of the free memory. Its events stay in memory, and writing
# them takes several times as much again.
_SHARE_OF_MEMORY = 1 / 8
# The operations that a summary lists. The trace has all.
_TABLE_ROWS = 40


class Profiler:
    def __init__(
        self, settings: EngineSettings, device: torch.device, group: Group, shared_state: SharedState
    ) -> None:
        self._settings = settings.profiler_config or ProfilerSettings()
        self._device = device
        self._group = group
        self._processes = settings.processes
        self._name = f"rank{settings.rank}"
        if settings.data_parallel_size > 1:
            self._name = f"dp{settings.replica}_{self._name}"
        self._shared_state = shared_state
        self._request: ProfileRequest | None = None  # from a start to its stop, its delay included
        self._recording: torch.profiler.profile | None = None
        self._steps = self._max_memory = 0

    def handle(self, request: ProfileRequest) -> Rows | Failure:
        """Start or stop the profiler, and answer once all ranks have done so."""
        answers = self._group.all_gather_objects(self._handle_on_this_rank(request))
        return next((each for each in answers if isinstance(each, Failure)), answers[0])

    def _handle_on_this_rank(self, request: ProfileRequest) -> Rows | Failure:
        if request.start and self._request:
            return Failure(request.id, "the profiler has been started already", invalid=True)
        try:
            if request.start:
                self._request, self._steps = request, 0
                self._begin_if_due()
            elif self._request:
                self._finish()
            else:
                log.info("No profile is being recorded, so there is none to stop")
        except Exception as error:
            return Failure(request.id, self._abandon(error))
        return Rows(request.id, b"", 0)

    def run(self, step: Callable[[], None]) -> None:
        """Call `step`, and record it if a profile has been asked for."""
        if self._recording is None:
            step()
        else:
            run_named("engine step", step, [], {})
        if self._request:
            try:
                self._after_step(self._request)
            except Exception as error:  # The requests must not suffer for it.
                self._abandon(error)

    def _after_step(self, request: ProfileRequest) -> None:
        self._steps += 1
        max_steps = request.max_iterations
        if max_steps is None:
            max_steps = self._settings.max_iterations
        if self._recording is None:
            self._begin_if_due()
        elif max_steps and self._steps >= max_steps:
            self._finish()
        elif self._is_too_large():
            log.warning("The profile is ended after %d steps, as it would take too much memory", self._steps)
            self._finish()

    def _is_too_large(self) -> bool:
        if _memory_in_use() > self._max_memory:
            return_freed_memory()  # Events that lie between freed activations keep those from being reused.
        return _memory_in_use() > self._max_memory

    def _begin_if_due(self) -> None:
        assert self._request is not None
        settings, delay = self._settings, self._request.delay_iterations
        if self._steps < (settings.delay_iterations if delay is None else delay):
            return
        self._steps, in_use = 0, _memory_in_use()
        self._max_memory = in_use + round(_SHARE_OF_MEMORY * (memory_limit() / self._processes - in_use))
        kinds = dict.fromkeys(["CPU", self._device.type.upper()])
        recording = torch.profiler.profile(
            activities=[getattr(torch.profiler.ProfilerActivity, kind) for kind in kinds],
            record_shapes=settings.torch_profiler_record_shapes,
            with_flops=settings.torch_profiler_with_flops,
            profile_memory=settings.torch_profiler_with_memory,
            with_stack=settings.torch_profiler_with_stack,
        )
        recording.start()
        self._recording = recording

    def _finish(self) -> None:
        request, recording = self._request, self._recording
        self._request = self._recording = None
        if request is None or recording is None:
            log.warning("The profiler was stopped before its delay had passed, so there is no trace")
            return
        self._shared_state.set_running([WRITING_PROFILE])
        recording.stop()
        folder = Path(self._settings.torch_profiler_dir)
        folder.mkdir(parents=True, exist_ok=True)
        stem = "_".join(filter(None, [request.prefix, f"{self._name}.{time.time_ns()}"]))
        trace, summary = folder / f"{stem}.pt.trace.json", folder / f"{stem}.summary.txt"
        recording.export_chrome_trace(str(trace))
        if self._settings.torch_profiler_use_gzip:
            trace = _compressed(trace)
        assert recording.profiler is not None and recording.profiler.kineto_results is not None
        summary.write_text(summarise(recording.profiler.kineto_results.events()))
        log.info("Wrote the profile of %d steps to %s, and %s beside it", self._steps, trace, summary.name)
        del recording
        return_freed_memory()

    def _abandon(self, error: Exception) -> str:
        self._request = self._recording = None
        log.error("The profiler failed", exc_info=error)
        return f"the profiler failed: {error}"


def _compressed(path: Path) -> Path:
    packed = path.with_name(f"{path.name}.gz")
    with path.open("rb") as plain, gzip.open(packed, "wb", compresslevel=1) as file:
        shutil.copyfileobj(plain, file)
    path.unlink()
    return packed


def _memory_in_use() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class _Total:
    calls: int = 0
    nanoseconds: int = 0
    self_nanoseconds: int = 0  # without the operations that it calls
    operations: int = 0


def summarise(events: Iterable[Any]) -> str:
    """Tables of the time that Kineto's `events` took, by operation and by operation and shapes."""
    by_name: dict[str, _Total] = defaultdict(_Total)
    by_shapes: dict[str, _Total] = defaultdict(_Total)
    timed = [event for event in events if not event.is_python_function() and event.duration_ns() > 0]
    enclosing: dict[object, list[tuple[int, list[_Total]]]] = defaultdict(list)  # by device and thread
    for event in sorted(timed, key=lambda event: (event.start_ns(), -event.duration_ns())):
        duration, stack = event.duration_ns(), enclosing[event.device_type(), event.start_thread_id()]
        while stack and stack[-1][0] <= event.start_ns():
            stack.pop()
        for outer in stack[-1][1] if stack else ():
            outer.self_nanoseconds -= duration
        totals = [by_name[event.name()]]
        if shapes := " ".join("x".join(map(str, shape)) for shape in event.shapes() if shape):
            totals.append(by_shapes[f"{event.name()} {shapes}"])
        for total in totals:
            total.calls += 1
            total.nanoseconds += duration
            total.self_nanoseconds += duration
            total.operations += event.flops() or event.kwinputs().get("flops", 0)
        stack.append((event.start_ns() + duration, totals))
    all_nanoseconds = sum(total.self_nanoseconds for total in by_name.values())
    tables = [_table("Operation", by_name, all_nanoseconds)]
    if by_shapes:
        tables.append(_table("Operation and shapes", by_shapes, all_nanoseconds))
    return "\n".join(tables)


def _table(title: str, totals: dict[str, _Total], all_nanoseconds: int) -> str:
    lines = [
        f"{'Self ms':>10} {'Self %':>7} {'Total ms':>10} {'Calls':>8} {'G ops':>9} {'G ops/s':>8}  {title}"
    ]
    for name, total in sorted(totals.items(), key=lambda item: -item[1].self_nanoseconds)[:_TABLE_ROWS]:
        work = ""
        if total.operations:
            work = f"{total.operations / 1e9:9.2f} {total.operations / total.nanoseconds:8.1f}"
        lines.append(
            f"{total.self_nanoseconds / 1e6:10.2f} {100 * total.self_nanoseconds / all_nanoseconds:7.1f} "
            f"{total.nanoseconds / 1e6:10.2f} {total.calls:8} {work:18}  {name}"
        )
    return "\n".join(lines) + "\n"
