"""Overlapped steps, which keep a GPU busy while its results are delivered and its next step is prepared."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from stapes.engine.decoder.scheduler import Limits, ScheduledSequence
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.decoder.stepper import DecoderStepper, Outcome, StepRunner
from stapes.engine.messages import EngineOutput, Report
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import ErrorHandler, failure_from
from stapes.models.interfaces import DecoderSpec

# Launching the encoder takes as long for one clip as for several. So admission waits for more requests to
# arrive while more than this many sequences run for each one that waits.
_RUNNING_PER_WAITING = 8
# It waits for at most this many steps, which bounds the delay of a lone request.
_MAX_STEPS_WAITED = 8

# Waits for the device, and then gives what `StepRunner.token_times` gives.
Timer = Callable[[], list[tuple[int, int]]]


class Launched(Protocol):
    """A step that has been queued on the device."""

    step: list[ScheduledSequence]

    def outcomes(self, wanted: list[ScheduledSequence]) -> list[Outcome]:
        """Wait for the device, and give the outcomes of the `wanted` part of the step."""


class LaunchingRunner(StepRunner, Protocol):
    def launch(self, step: list[ScheduledSequence], after: Launched | None = None) -> Launched:
        """Queue a step. The sequences of `after` are fed the tokens which that step is still sampling."""

    def launch_token_times(self, sequences: list[Sequence]) -> list[Timer]:
        """Queue the timing of finished sequences, whose pages may then be given up at once."""


class OverlappedStepper(DecoderStepper):
    """While its sequences only decode, it queues each step before it has the tokens of the one before.

    A sequence that has just ended then computes one position too many, on pages that it may have given up.
    That is harmless, as the device runs steps in order and their next owner writes before it reads.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        runner: LaunchingRunner,
        limits: Limits,
        max_length: int,
        shared_state: SharedState | None = None,
        on_error: ErrorHandler = lambda error: None,
    ) -> None:
        super().__init__(spec, runner, limits, max_length, shared_state, on_error)
        self._launch, self._launch_token_times = runner.launch, runner.launch_token_times
        self._ahead: Launched | None = None  # the next step, if it has been queued already
        self._scheduled: list[ScheduledSequence] = []
        self._steps_waited = 0
        # Those that ended in this step, to be timed together. Their reports follow with the next step's.
        self._ended: list[Sequence] = []
        self._being_timed: list[tuple[EngineOutput, Timer]] = []  # queued in this step
        self._due: list[tuple[EngineOutput, Timer]] = []  # queued in the step before

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._being_timed)

    def step(self) -> list[Report]:
        self._due, self._being_timed = self._being_timed, []
        reports = super().step()
        return [*reports, *self._timed_reports()]

    def _schedule(self) -> list[ScheduledSequence]:
        queued = self._ahead.step if self._ahead else []
        step = [item for item in queued if self._sequences.get(item.sequence.request.id) is item.sequence]
        if not step:
            self._ahead = None
            step = super()._schedule()
        self._scheduled = step
        return step

    def _run(self, step: list[ScheduledSequence]) -> list[Outcome]:
        try:
            return self._run_overlapped(step)
        except Exception as error:
            self._on_error(error)
        # The fault may lie with a new sequence in the next step, or with one that has left this step since
        # its launch. Only a failure of the step by itself counts against its sequences.
        return self._launch(step).outcomes(step)

    def _run_overlapped(self, step: list[ScheduledSequence]) -> list[Outcome]:
        launched, self._ahead = self._ahead, None
        launched = launched or self._launch(step)
        ahead = None
        if next_step := self._schedule_next(step):
            # A fault on the device may now come from either step.
            ids = dict.fromkeys(item.sequence.request.id for item in (*step, *next_step))
            self.shared_state.set_running(list(ids))
            ahead = self._launch(next_step, launched)
        self._reports += self._timed_reports()  # While the device has the most to do.
        outcomes = launched.outcomes(step)
        self._ahead = ahead  # Only now, since a step that fails is run again from the start.
        return outcomes

    def _schedule_next(self, step: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """The step to queue behind this one. There is none while a fault is being traced."""
        is_whole = len(step) == len(self._scheduled)
        if not is_whole or any(sequence.request.isolated for sequence in self._sequences.values()):
            return []
        return self.scheduler.schedule_ahead(step, admit=self._should_admit())

    def _should_admit(self) -> bool:
        """Whether the next step takes waiting sequences. Each call counts as one step of waiting."""
        if not self.scheduler.can_admit:
            self._steps_waited = 0
            return False
        self._steps_waited += 1
        running = self.scheduler.num_running
        waiting = min(len(self._sequences), self._limits.max_sequences) - running
        if _RUNNING_PER_WAITING * waiting < running and self._steps_waited <= _MAX_STEPS_WAITED:
            return False
        self._steps_waited = 0
        return True

    def _deliver_all(self, step: list[ScheduledSequence], outcomes: list[Outcome]) -> None:
        super()._deliver_all(step, outcomes)
        ended, self._ended = self._ended, []
        if ended:
            self._start_timing(ended)

    def _finish_timed(self, sequence: Sequence) -> None:
        self._ended.append(sequence)

    def _start_timing(self, ended: list[Sequence]) -> None:
        """Queue the timing of these sequences together or, if that raises, one by one."""
        try:
            timers = self._launch_token_times(ended)
        except Exception as error:
            self._on_error(error)
            if len(ended) == 1:
                self._fail(ended[0], failure_from(ended[0].request.id, error))
                return
        else:
            for sequence, timer in zip(ended, timers, strict=True):
                self._being_timed.append((sequence.unreported.freeze(), timer))
                self._remove(sequence.request.id, str(sequence.unreported.finish_reason))
            return
        for sequence in ended:
            self._start_timing([sequence])

    def _timed_reports(self) -> list[Report]:
        due, self._due = self._due, []
        return [self._with_spans(output, timer) for output, timer in due]

    def _with_spans(self, output: EngineOutput, timer: Timer) -> Report:
        try:
            return replace(output, spans=tuple(timer()))
        except Exception as error:
            self._on_error(error)
            return failure_from(output.id, error)
