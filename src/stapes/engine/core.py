"""The engine's step: schedule, run, deliver."""

import logging
import math
from collections.abc import Callable

from stapes.engine.admission import admit
from stapes.engine.messages import Failure, Report, Request
from stapes.engine.scheduler import Limits, Scheduler, Work
from stapes.engine.sequence import Sequence
from stapes.errors import InvalidRequestError
from stapes.models.family import ModelSpec

log = logging.getLogger(__name__)

RunStep = Callable[[list[Work]], list[tuple[int, float]]]


class Engine:
    """The pool must hold one sequence of `max_length` with a full window of audio."""

    def __init__(self, spec: ModelSpec, run: RunStep, limits: Limits, max_length: int) -> None:
        self._spec = spec
        self._run = run
        self._max_length = max_length
        self.scheduler = Scheduler(limits)
        self._sequences: dict[int, Sequence] = {}
        self._reports: list[Report] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._reports)

    def add(self, request: Request) -> None:
        try:
            sequence = admit(request, self._spec, self._max_length)
        except InvalidRequestError as error:
            self._reports.append(Failure(request.id, str(error), invalid=True, param=error.param))
            return
        self._sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> list[Report]:
        if step := self.scheduler.schedule():
            self._execute(step)
        reports, self._reports = self._reports, []
        return reports

    def _execute(self, step: list[Work]) -> None:
        """Run a step. If it raises, halve it until the culprit stands alone."""
        try:
            results = iter(self._run(step))
        except Exception as error:
            if len(step) == 1:
                log.exception("A request failed in the engine")
                self._fail(step[0].sequence, f"the engine failed on this request: {error}")
                return
        else:
            for work in step:
                work.sequence.computed = work.stop
                if work.needs_token:
                    self._deliver(work.sequence, *next(results))
            return
        # Outside the handler, so that the traceback no longer holds the failed step's tensors.
        self._execute(step[: len(step) // 2])
        self._execute(step[len(step) // 2 :])

    def _deliver(self, sequence: Sequence, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            self._fail(sequence, "the model's output was not finite; try --dtype float32")
            return
        sequence.accept(token, logprob, self._max_length)
        if progress := sequence.take_report():
            self._reports.append(progress)
            if progress.finish:
                self.cancel(progress.id)

    def _fail(self, sequence: Sequence, reason: str) -> None:
        self._reports.append(Failure(sequence.request.id, reason))
        self.cancel(sequence.request.id)
