"""The step of a next-token decoder: schedule, run the model, deliver the tokens."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from stapes.engine.decoder.admission import admit
from stapes.engine.decoder.encoder_cache import EncoderCache
from stapes.engine.decoder.request_stats import RequestStats
from stapes.engine.decoder.scheduler import Limits, ScheduledSequence, Scheduler
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.messages import Failure, GenerateRequest, Report
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.sampling import Candidate
from stapes.engine.stepper import ErrorHandler, failure_from
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import DecoderSpec


@dataclass
class Outcome:
    """What a step gave for one scheduled sequence."""

    candidates: list[list[Candidate]] = field(default_factory=list)  # per beam, if it needs a token
    probe_prob: float | None = None
    after_draft: list[list[Candidate]] = field(default_factory=list)  # after each token of its draft
    span_logprobs: tuple[tuple[float, ...], ...] = ()


class StepRunner(Protocol):
    """The part of a step that needs tensors. `ModelRunner` is the real one."""

    def run(self, step: list[ScheduledSequence]) -> list[Outcome]: ...

    def encode_in_layers(self, sequence: Sequence) -> Iterator[None]:
        """Put the sequence's audio into the pool ahead of its first step, pausing after each layer."""

    def token_times(self, sequence: Sequence) -> list[tuple[int, int]]:
        """The samples at which each generated token starts and ends, or nothing.

        The sequence has finished, and still has its pages.
        """


class DecoderStepper:
    """Continuous batching over a paged pool, which must hold a sequence of `max_length` with a full window.

    If a step raises, it is halved until the request at fault stands alone, and the others go on.
    """

    request_type = GenerateRequest

    def __init__(
        self,
        spec: DecoderSpec,
        runner: StepRunner,
        limits: Limits,
        max_length: int,
        shared_state: SharedState | None = None,
        on_error: ErrorHandler = lambda error: None,
    ) -> None:
        self.spec = spec
        self.scheduler = Scheduler(limits)
        self.encoder_cache = EncoderCache(limits.encoder_cache_bytes)
        self.shared_state = shared_state or SharedState()
        self._runner = runner
        self._limits = limits
        self._max_length = max_length
        self._on_error = on_error
        self._sequences: dict[int, Sequence] = {}
        self._request_stats: dict[int, RequestStats] = {}
        self._reports: list[Report] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._reports)

    def add(self, request: GenerateRequest) -> None:
        self.shared_state.set_running([request.id])
        try:
            sequence = admit(request, self.spec, self._max_length, self._limits.pages)
        except InvalidRequestError as error:
            self._reports.append(failure_from(request.id, error))
        except Exception as error:
            self._on_error(error)
            self._reports.append(failure_from(request.id, error))
            self.shared_state.stats["error"] += 1
        else:
            sequence.encoder_entry = self.encoder_cache.acquire(request)
            self._sequences[request.id] = sequence
            self._request_stats[request.id] = RequestStats(sequence, self.shared_state.stats)
            self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        self._remove(request_id, "abort")

    def step(self) -> list[Report]:
        step = self._schedule()
        if encoding := next((item.sequence for item in step if item.sequence.is_encoding), None):
            self._encode_layer(encoding)
        else:
            self._count_step(step)
            if batched := [item for item in step if not item.sequence.request.isolated]:
                self._execute(batched)
            for item in step:
                if item.sequence.request.isolated:
                    self._execute([item])
        reports, self._reports = self._reports, []
        return reports

    # `OverlappedStepper` overrides the next four.

    def _schedule(self) -> list[ScheduledSequence]:
        return self.scheduler.schedule()

    def _run(self, step: list[ScheduledSequence]) -> list[Outcome]:
        return self._runner.run(step)

    def _deliver_all(self, step: list[ScheduledSequence], outcomes: list[Outcome]) -> None:
        for item, outcome in zip(step, outcomes, strict=True):
            item.sequence.num_computed = item.stop
            if outcome.probe_prob is not None:
                item.sequence.unreported.probe_prob = outcome.probe_prob
            if outcome.span_logprobs:
                item.sequence.unreported.span_logprobs, item.sequence.span_probe = outcome.span_logprobs, None
            if outcome.candidates:
                self._deliver(item, outcome)

    def _finish_timed(self, sequence: Sequence) -> None:
        sequence.unreported.spans = tuple(self._runner.token_times(sequence))
        self._report(sequence)

    def _encode_layer(self, sequence: Sequence) -> None:
        """Take one layer in place of the step, which is then scheduled again."""
        self.shared_state.set_running([sequence.request.id])
        self._update_gauges()
        self._request_stats[sequence.request.id].on_scheduled(time.monotonic(), prefix_caching=False)
        sequence.encoder_layers = sequence.encoder_layers or self._runner.encode_in_layers(sequence)
        try:
            next(sequence.encoder_layers)
        except StopIteration:
            sequence.is_encoding = False
        except Exception as error:
            self._on_error(error)
            self._fail(sequence, failure_from(sequence.request.id, error))

    def _execute(self, step: list[ScheduledSequence]) -> None:
        """Run a batch and deliver its tokens. If it raises, run each half by itself."""
        self.shared_state.set_running([item.sequence.request.id for item in step])
        try:
            outcomes = self._run(step)
        except Exception as error:
            self._on_error(error)
            if len(step) == 1:
                self._fail(step[0].sequence, failure_from(step[0].sequence.request.id, error))
                return
        else:
            self._deliver_all(step, outcomes)
            return
        # Outside the handler, so that the traceback no longer holds the failed step's tensors.
        self._execute(step[: len(step) // 2])
        self._execute(step[len(step) // 2 :])

    def _deliver(self, item: ScheduledSequence, outcome: Outcome) -> None:
        """Give a sequence its next token, and one more for each token of its draft that was right."""
        sequence = item.sequence
        if any(math.isnan(candidates[0][1]) for candidates in (*outcome.candidates, *outcome.after_draft)):
            reason = "the model's output was not finite; try --dtype float32"
            self._fail(sequence, Failure(sequence.request.id, reason))
            return
        try:
            if not sequence.open_choices:
                sequence.draft = ()
            sequence.accept(outcome.candidates, self._max_length)
            for drafted, candidates in zip(item.draft, outcome.after_draft, strict=True):
                if not sequence.follows_draft(drafted):
                    break
                sequence.num_computed += 1
                sequence.accept([candidates], self._max_length)
            self._request_stats[sequence.request.id].on_stepped(time.monotonic())
            if sequence.unreported.finish_reason and sequence.request.timed:
                self._finish_timed(sequence)
                return
        except Exception as error:
            self._on_error(error)
            self._fail(sequence, failure_from(sequence.request.id, error))
            return
        self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        if output := sequence.take_output():
            self._reports.append(output)
            if output.finish_reason:
                self._remove(output.id, output.finish_reason)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        self._reports.append(failure)
        self.scheduler.unshare(sequence)
        self._remove(failure.id, "error")

    def _remove(self, request_id: int, reason: str) -> None:
        """Free all that a request holds, and count it under `reason`."""
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)
            if sequence.encoder_entry:
                self.encoder_cache.release(sequence.encoder_entry)
                sequence.encoder_entry = None
            self._request_stats.pop(request_id).on_finished(reason)
            self._update_gauges()

    def _count_step(self, step: list[ScheduledSequence]) -> None:
        now, prefix_caching = time.monotonic(), self._limits.prefix_caching
        self._update_gauges()
        for item in step:
            self._request_stats[item.sequence.request.id].on_scheduled(now, prefix_caching=prefix_caching)
        if step:
            self.shared_state.stats.observe("iteration_tokens_total", sum(item.rows for item in step))

    def _update_gauges(self) -> None:
        stats, scheduler = self.shared_state.stats, self.scheduler
        stats["num_requests_running"] = scheduler.num_running
        stats["num_requests_waiting"] = len(self._sequences) - scheduler.num_running
        stats["kv_cache_usage_perc"] = 1 - scheduler.free_pages / self._limits.pages
        stats["num_preemptions"] = scheduler.preemptions
