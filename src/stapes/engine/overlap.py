"""Keeping a GPU busy while its results are delivered and its next step is prepared."""

from collections.abc import Callable
from typing import Protocol

from stapes.engine.core import Engine, Outcome, StepRunner, unforeseen
from stapes.engine.messages import Progress, Report
from stapes.engine.scheduler import Limits, Work
from stapes.engine.sequence import Sequence
from stapes.models.family import ModelSpec

# A step that admits has neither graph nor overlap. So while a batch is this many times the newcomers, they
# wait some steps for company.
_CROWD, _MOST_STEPS_WAITED = 8, 8


class Launched(Protocol):
    step: list[Work]

    def outcomes(self, wanted: list[Work]) -> list[Outcome]:
        """Waits for the device."""


class LaunchingRunner(StepRunner, Protocol):
    def launch(self, step: list[Work], after: Launched | None = None) -> Launched:
        """With `after`, each sequence is fed the token which that step is still choosing."""

    def launch_times(self, sequence: Sequence) -> Callable[[], list[int]]:
        """The result waits for the device, and needs the sequence's pages no more."""


class OverlappedEngine(Engine):
    """While all sequences merely go on, it queues each step before it has the tokens of the one before.

    A sequence that has just ended then computes one position too many, on pages that it may have given up.
    That is harmless, as the device runs steps in order and their next owner writes before it reads.
    """

    def __init__(self, spec: ModelSpec, runner: LaunchingRunner, limits: Limits, max_length: int) -> None:
        super().__init__(spec, runner, limits, max_length)
        self._launch, self._launch_times = runner.launch, runner.launch_times
        self._ahead: Launched | None = None
        self._steps_waited = 0
        # Of the sequences that have just ended. Their reports follow once the device has more to do.
        self._being_timed: list[tuple[Progress, Callable[[], list[int]]]] = []

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._being_timed)

    def step(self) -> list[Report]:
        earlier, self._being_timed = self._being_timed, []
        reports = super().step()
        held = {progress.id for progress, _ in self._being_timed}
        return [*(self._timed(*each) for each in earlier), *(r for r in reports if r.id not in held)]

    def _time(self, sequence: Sequence) -> None:
        self._being_timed.append((sequence.unreported, self._launch_times(sequence)))

    def _timed(self, progress: Progress, times: Callable[[], list[int]]) -> Report:
        try:
            progress.times = times()
        except Exception as error:
            self.on_error(error)
            return unforeseen(progress.id, error)
        return progress

    def _schedule(self) -> list[Work]:
        queued = self._ahead.step if self._ahead else []
        if step := [
            work for work in queued if self._sequences.get(work.sequence.request.id) is work.sequence
        ]:
            return step
        self._ahead = None
        return super()._schedule()

    def _run(self, step: list[Work]) -> list[Outcome]:
        launched, self._ahead = self._ahead, None
        launched = launched or self._launch(step)
        following = [] if self._must_admit() else self.scheduler.continuation(step)
        ahead = self._launch(following, launched) if following else None
        outcomes = launched.outcomes(step)
        self._ahead = ahead  # Only now, since a step that fails is run again from the start.
        return outcomes

    def _must_admit(self) -> bool:
        if not self.scheduler.can_admit:
            self._steps_waited = 0
            return False
        self._steps_waited += 1
        waiting = len(self._sequences) - self.scheduler.running
        return _CROWD * waiting >= self.scheduler.running or self._steps_waited > _MOST_STEPS_WAITED
