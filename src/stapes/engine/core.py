"""The engine's step: schedule, run, deliver."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from stapes.engine.admission import admit
from stapes.engine.journal import Journal
from stapes.engine.messages import Failure, Report, Request
from stapes.engine.scheduler import Limits, Scheduler, Work
from stapes.engine.sequence import Candidate, Sequence
from stapes.engine.timing import Timing
from stapes.errors import InvalidRequestError
from stapes.models.family import ModelSpec

log = logging.getLogger(__name__)


class Breakdown(BaseException):
    """The engine's process must end, so that the supervisor starts another. No handler may hold it up."""


@dataclass
class Outcome:
    """What a step found for one work."""

    candidates: list[list[Candidate]] = field(default_factory=list)  # per lane, if it needs a token
    watched: float | None = None
    after_draft: list[list[Candidate]] = field(default_factory=list)  # after each token of its draft


class StepRunner(Protocol):
    def run(self, step: list[Work]) -> list[Outcome]: ...

    def times(self, sequence: Sequence) -> list[int]:
        """`Progress.times` for a sequence that has finished and still has its pages."""


class Engine:
    """The pool must hold one sequence of `max_length` with a full window of audio."""

    def __init__(self, spec: ModelSpec, runner: StepRunner, limits: Limits, max_length: int) -> None:
        self.spec = spec
        self._runner = runner
        self._limits = limits
        self._max_length = max_length
        self.scheduler = Scheduler(limits)
        self.journal = Journal()
        # Called before an error is put down to one request. What it raises ends the step.
        self.on_error: Callable[[Exception], None] = lambda error: None
        self._sequences: dict[int, Sequence] = {}
        self._timings: dict[int, Timing] = {}
        self._reports: list[Report] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._reports)

    def add(self, request: Request) -> None:
        self.journal.note([request.id])
        try:
            sequence = admit(request, self.spec, self._max_length, self._limits.pages)
        except InvalidRequestError as error:
            self._reports.append(Failure(request.id, str(error), invalid=True, param=error.param))
        except Exception as error:
            self.on_error(error)
            self._reports.append(unforeseen(request.id, error))
            self.journal.stats["error"] += 1
        else:
            self._sequences[request.id] = sequence
            self._timings[request.id] = Timing(sequence, self.journal.stats)
            self.scheduler.add(sequence)

    def cancel(self, request_id: int, reason: str = "abort") -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)
            self._timings.pop(request_id).ends(reason)
            self._note_load()

    def step(self) -> list[Report]:
        step, now = self._schedule(), time.monotonic()
        self._note_load()
        for work in step:
            self._timings[work.sequence.request.id].runs(now, looked_up=self._limits.shares_prefixes)
        if step:
            self.journal.stats.observe("iteration_tokens_total", sum(work.rows for work in step))
        shared = [work for work in step if not work.sequence.request.apart]
        for part in filter(None, [shared, *([work] for work in step if work.sequence.request.apart)]):
            self._execute(part)
        reports, self._reports = self._reports, []
        return reports

    def _schedule(self) -> list[Work]:
        return self.scheduler.schedule()

    def _run(self, step: list[Work]) -> list[Outcome]:
        return self._runner.run(step)

    def _finish_timed(self, sequence: Sequence) -> None:
        sequence.unreported.times = self._runner.times(sequence)
        self._report(sequence)

    def _note_load(self) -> None:
        stats, scheduler = self.journal.stats, self.scheduler
        stats["num_requests_running"] = scheduler.running
        stats["num_requests_waiting"] = len(self._sequences) - scheduler.running
        stats["kv_cache_usage_perc"] = 1 - scheduler.free_pages / self._limits.pages
        stats["num_preemptions"] = scheduler.preemptions

    def _execute(self, step: list[Work]) -> None:
        """Run a step. If it raises, halve it until the culprit stands alone."""
        self.journal.note([work.sequence.request.id for work in step])
        try:
            outcomes = self._run(step)
        except Exception as error:
            self.on_error(error)
            if len(step) == 1:
                self._fail(step[0].sequence, unforeseen(step[0].sequence.request.id, error))
                return
        else:
            self._deliver_all(step, outcomes)
            return
        # Outside the handler, so that the traceback no longer holds the failed step's tensors.
        self._execute(step[: len(step) // 2])
        self._execute(step[len(step) // 2 :])

    def _deliver_all(self, step: list[Work], outcomes: list[Outcome]) -> None:
        for work, outcome in zip(step, outcomes, strict=True):
            work.sequence.computed = work.stop
            if outcome.watched is not None:
                work.sequence.unreported.watched = outcome.watched
            if outcome.candidates:
                self._deliver(work, outcome)

    def _deliver(self, work: Work, outcome: Outcome) -> None:
        sequence = work.sequence
        if any(math.isnan(offered[0][1]) for offered in (*outcome.candidates, *outcome.after_draft)):
            reason = "the model's output was not finite; try --dtype float32"
            self._fail(sequence, Failure(sequence.request.id, reason))
            return
        try:
            if not sequence.open_choices:
                sequence.draft = ()
            sequence.accept(outcome.candidates, self._max_length)
            for guess, offered in zip(work.draft, outcome.after_draft, strict=True):
                if sequence.unreported.finish or sequence.tokens[-1] != guess:
                    break
                sequence.computed += 1
                sequence.accept([offered], self._max_length)
            self._timings[sequence.request.id].has_stepped(time.monotonic())
            if sequence.unreported.finish and sequence.request.timed:
                self._finish_timed(sequence)
                return
        except Exception as error:
            self.on_error(error)
            self._fail(sequence, unforeseen(sequence.request.id, error))
            return
        self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        if progress := sequence.take_report():
            self._reports.append(progress)
            if progress.finish:
                self.cancel(progress.id, progress.finish)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        self._reports.append(failure)
        self.scheduler.distrust(sequence)
        self.cancel(failure.id, "error")


def unforeseen(request_id: int, error: Exception) -> Failure:
    log.error("A request failed in the engine", exc_info=error)
    return Failure(request_id, f"the engine failed on this request: {str(error) or type(error).__name__}")
