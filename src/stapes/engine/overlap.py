"""Keeping a GPU busy while its results are delivered and its next step is prepared."""

from typing import Protocol

from stapes.engine.core import Engine, Outcome, StepRunner
from stapes.engine.scheduler import Limits, Work
from stapes.models.family import ModelSpec


class Launched(Protocol):
    step: list[Work]

    def outcomes(self, wanted: list[Work]) -> list[Outcome]:
        """Waits for the device."""


class LaunchingRunner(StepRunner, Protocol):
    def launch(self, step: list[Work], after: Launched | None = None) -> Launched:
        """With `after`, each sequence is fed the token which that step is still choosing."""


class OverlappedEngine(Engine):
    """While all sequences merely go on, it queues each step before it has the tokens of the one before.

    A sequence that has just ended then computes one position too many, on pages that it may have given up.
    That is harmless, as the device runs steps in order and their next owner writes before it reads.
    """

    def __init__(self, spec: ModelSpec, runner: LaunchingRunner, limits: Limits, max_length: int) -> None:
        super().__init__(spec, runner, limits, max_length)
        self._launch = runner.launch
        self._ahead: Launched | None = None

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
        following = self.scheduler.continuation(step)
        ahead = self._launch(following, launched) if following else None
        outcomes = launched.outcomes(step)
        self._ahead = ahead  # Only now, since a step that fails is run again from the start.
        return outcomes
