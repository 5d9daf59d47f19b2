"""PyTorch's profiler around the engine's steps."""

import gzip
import logging
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from stapes.engine.journal import WRITING_PROFILE, Journal
from stapes.engine.messages import Failure, ProfileRequest, Rows
from stapes.engine.placement import Place
from stapes.engine.profile_summary import summarise
from stapes.heap import return_freed_memory
from stapes.ops.traced import run_named
from stapes.resources import memory_limit
from stapes.settings import EngineSettings
from stapes.settings.profiler import ProfilerSettings

log = logging.getLogger(__name__)

# Events stay in memory, and writing them takes several times as much again.
_SHARE_OF_MEMORY = 1 / 8


class Profiler:
    def __init__(self, settings: EngineSettings, place: Place, journal: Journal) -> None:
        self._settings = settings.profiler_config or ProfilerSettings()
        self._place = place
        self._processes = settings.processes
        self._name = f"dp{settings.replica}_" * (settings.data_parallel_size > 1) + f"rank{settings.rank}"
        self._journal = journal
        self._asked: ProfileRequest | None = None
        self._recording: torch.profiler.profile | None = None
        self._steps = self._most_memory = 0

    def answer(self, request: ProfileRequest) -> Rows | Failure:
        """Once all ranks have done it."""
        answers = self._place.group.everyones(self._own_answer(request))
        return next((each for each in answers if isinstance(each, Failure)), answers[0])

    def _own_answer(self, request: ProfileRequest) -> Rows | Failure:
        if request.start and self._asked:
            return Failure(request.id, "the profiler has been started already", invalid=True)
        try:
            if request.start:
                self._asked, self._steps = request, 0
                self._begin_if_due()
            elif self._asked:
                self._finish()
            else:
                log.info("No profile is being recorded, so there is none to stop")
        except Exception as error:
            return Failure(request.id, self._give_up(error))
        return Rows(request.id, b"", 0)

    def run(self, step: Callable[[], None]) -> None:
        if self._recording is None:
            step()
        else:
            run_named("engine step", step, [], {})
        if self._asked:
            try:
                self._after_step(self._asked)
            except Exception as error:  # The requests must not suffer for it.
                self._give_up(error)

    def _after_step(self, asked: ProfileRequest) -> None:
        self._steps += 1
        most = self._settings.max_iterations if asked.max_iterations is None else asked.max_iterations
        if self._recording is None:
            self._begin_if_due()
        elif most and self._steps >= most:
            self._finish()
        elif self._is_too_large():
            log.warning("The profile is ended after %d steps, as it would take too much memory", self._steps)
            self._finish()

    def _is_too_large(self) -> bool:
        if _memory_in_use() > self._most_memory:
            return_freed_memory()  # Events that lie between freed activations keep those from being reused.
        return _memory_in_use() > self._most_memory

    def _begin_if_due(self) -> None:
        assert self._asked is not None
        settings, delay = self._settings, self._asked.delay_iterations
        if self._steps < (settings.delay_iterations if delay is None else delay):
            return
        self._steps, in_use = 0, _memory_in_use()
        self._most_memory = in_use + round(_SHARE_OF_MEMORY * (memory_limit() / self._processes - in_use))
        kinds = dict.fromkeys(["CPU", self._place.device.type.upper()])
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
        asked, recording = self._asked, self._recording
        self._asked = self._recording = None
        if asked is None or recording is None:
            log.warning("The profiler was stopped before its delay had passed, so there is no trace")
            return
        self._journal.note([WRITING_PROFILE])
        recording.stop()
        folder = Path(self._settings.torch_profiler_dir)
        folder.mkdir(parents=True, exist_ok=True)
        stem = "_".join(filter(None, [asked.prefix, f"{self._name}.{time.time_ns()}"]))
        trace, summary = folder / f"{stem}.pt.trace.json", folder / f"{stem}.summary.txt"
        recording.export_chrome_trace(str(trace))
        if self._settings.torch_profiler_use_gzip:
            trace = _compressed(trace)
        assert recording.profiler is not None and recording.profiler.kineto_results is not None
        summary.write_text(summarise(recording.profiler.kineto_results.events()))
        log.info("Wrote the profile of %d steps to %s, and %s beside it", self._steps, trace, summary.name)
        del recording
        return_freed_memory()

    def _give_up(self, error: Exception) -> str:
        self._asked = self._recording = None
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
