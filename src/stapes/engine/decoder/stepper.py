"""The step of a next-token decoder: schedule, run the model, deliver the tokens."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import numpy as np

from stapes.engine.decoder.beam_search import BeamSearch
from stapes.engine.decoder.request_stats import Timing
from stapes.engine.decoder.scheduler import Limits, ScheduledSequence, Scheduler
from stapes.engine.decoder.sequence import Candidate, Sequence
from stapes.engine.messages import Failure, GenerateRequest, Report
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import ErrorHandler, failure_from
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import DecoderSpec
from stapes.models.prompt import Audio, Choice, Embeddings, Part, TokenProbe, Tokens
from stapes.ops.pages import pages_for


@dataclass
class Outcome:
    """What a step found for one work."""

    candidates: list[list[Candidate]] = field(default_factory=list)  # per beam, if it needs a token
    watched: float | None = None
    after_draft: list[list[Candidate]] = field(default_factory=list)  # after each token of its draft


class StepRunner(Protocol):
    def run(self, step: list[ScheduledSequence]) -> list[Outcome]: ...

    def times(self, sequence: Sequence) -> list[int]:
        """`Progress.times` for a sequence that has finished and still has its pages."""


class DecoderStepper:
    """The pool must hold one sequence of `max_length` with a full window of audio."""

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
        self._runner = runner
        self._limits = limits
        self._max_length = max_length
        self.scheduler = Scheduler(limits)
        self.shared_state = shared_state or SharedState()
        self.on_error = on_error
        self._sequences: dict[int, Sequence] = {}
        self._timings: dict[int, Timing] = {}
        self._reports: list[Report] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._reports)

    def add(self, request: GenerateRequest) -> None:
        self.shared_state.set_running([request.id])
        try:
            sequence = admit(request, self.spec, self._max_length, self._limits.pages)
        except InvalidRequestError as error:
            self._reports.append(Failure(request.id, str(error), invalid=True, param=error.param))
        except Exception as error:
            self.on_error(error)
            self._reports.append(failure_from(request.id, error))
            self.shared_state.stats["error"] += 1
        else:
            self._sequences[request.id] = sequence
            self._timings[request.id] = Timing(sequence, self.shared_state.stats)
            self.scheduler.add(sequence)

    def abort(self, request_id: int, reason: str = "abort") -> None:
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
            self.shared_state.stats.observe("iteration_tokens_total", sum(work.rows for work in step))
        shared = [work for work in step if not work.sequence.request.isolated]
        for part in filter(None, [shared, *([work] for work in step if work.sequence.request.isolated)]):
            self._execute(part)
        reports, self._reports = self._reports, []
        return reports

    def _schedule(self) -> list[ScheduledSequence]:
        return self.scheduler.schedule()

    def _run(self, step: list[ScheduledSequence]) -> list[Outcome]:
        return self._runner.run(step)

    def _finish_timed(self, sequence: Sequence) -> None:
        sequence.unreported.spans = tuple(pairwise(self._runner.times(sequence)))
        self._report(sequence)

    def _note_load(self) -> None:
        stats, scheduler = self.shared_state.stats, self.scheduler
        stats["num_requests_running"] = scheduler.running
        stats["num_requests_waiting"] = len(self._sequences) - scheduler.running
        stats["kv_cache_usage_perc"] = 1 - scheduler.free_pages / self._limits.pages
        stats["num_preemptions"] = scheduler.preemptions

    def _execute(self, step: list[ScheduledSequence]) -> None:
        """Run a step. If it raises, halve it until the culprit stands alone."""
        self.shared_state.set_running([work.sequence.request.id for work in step])
        try:
            outcomes = self._run(step)
        except Exception as error:
            self.on_error(error)
            if len(step) == 1:
                self._fail(step[0].sequence, failure_from(step[0].sequence.request.id, error))
                return
        else:
            self._deliver_all(step, outcomes)
            return
        # Outside the handler, so that the traceback no longer holds the failed step's tensors.
        self._execute(step[: len(step) // 2])
        self._execute(step[len(step) // 2 :])

    def _deliver_all(self, step: list[ScheduledSequence], outcomes: list[Outcome]) -> None:
        for work, outcome in zip(step, outcomes, strict=True):
            work.sequence.computed = work.stop
            if outcome.watched is not None:
                work.sequence.unreported.probe_prob = outcome.watched
            if outcome.candidates:
                self._deliver(work, outcome)

    def _deliver(self, work: ScheduledSequence, outcome: Outcome) -> None:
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
                if sequence.unreported.finish_reason or sequence.tokens[-1] != guess:
                    break
                sequence.computed += 1
                sequence.accept([offered], self._max_length)
            self._timings[sequence.request.id].has_stepped(time.monotonic())
            if sequence.unreported.finish_reason and sequence.request.timed:
                self._finish_timed(sequence)
                return
        except Exception as error:
            self.on_error(error)
            self._fail(sequence, failure_from(sequence.request.id, error))
            return
        self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        if progress := sequence.take_report():
            self._reports.append(progress)
            if progress.finish_reason:
                self.abort(progress.id, progress.finish_reason)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        self._reports.append(failure)
        self.scheduler.distrust(sequence)
        self.abort(failure.id, "error")


def admit(request: GenerateRequest, spec: DecoderSpec, max_length: int, pool_pages: int) -> Sequence:
    for part in request.prompt:
        _check_part(part, spec)
    for name in ("stop_tokens", "suppressed", "suppressed_first", "allowed", "forced", "draft"):
        _check_ids(getattr(request, name), spec, name)
    _check_ids((token for token, _ in request.logit_bias), spec, "logit_bias")
    _check_ids((token for phrase in request.banned_phrases for token in phrase), spec, "bad_words")
    if request.max_tokens <= len(request.forced):
        raise InvalidRequestError("max_tokens leaves nothing to generate", param="max_tokens")
    if request.beams < 1:
        raise InvalidRequestError("a search needs at least one beam", param="beam_size")
    sequence = (BeamSearch if request.beams > 1 else Sequence)(request, spec)
    if spec.cross_attention and len(sequence.clips) != 1:
        raise InvalidRequestError(f"this model takes one clip, not {len(sequence.clips)}", param="prompt")
    endings = [ending for choice in sequence.open_choices.values() for ending in choice.endings]
    length = len(sequence.tokens) + max(map(len, endings), default=0)
    if length >= max_length:
        raise InvalidRequestError(
            f"the prompt takes {length} positions, which leaves no room for output within "
            f"the model's length of {max_length}",
            param="prompt",
        )
    room = (pool_pages - pages_for(sequence.cross_rows)) // pages_for(
        min(length + request.max_tokens, max_length)
    )
    if request.beams > room:
        raise InvalidRequestError(
            f"the cache has room for {room} beams, not {request.beams}; raise --kv-cache-memory-bytes",
            param="beam_size",
        )
    if request.beams == 1:
        sequence.draft = request.draft[
            : min(request.max_tokens - len(request.forced), max_length - length) - 1
        ]
    return sequence


def _check_part(part: Part, spec: DecoderSpec) -> None:
    match part:
        case Tokens(ids):
            _check_ids(ids, spec, "prompt")
        case Choice(candidates):
            _require(bool(candidates), "a choice needs at least one candidate")
            _check_ids(candidates, spec, "prompt")
        case TokenProbe(token):
            _check_ids([token], spec, "prompt")
        case Audio(pcm):
            _require(
                len(pcm) % 4 == 0 and 0 < len(part.samples) <= spec.window_samples,
                f"a clip must hold from 1 to {spec.window_samples} samples, not {len(pcm) / 4:.10g}",
            )
            _require(bool(np.isfinite(part.samples).all()), "the audio holds NaN or infinity")
        case Embeddings(data, width):
            _require(
                width == spec.hidden_size and bool(data) and len(data) % (4 * width) == 0,
                f"embeddings must be one or more rows of {spec.hidden_size} values",
            )
            _require(bool(np.isfinite(part.rows).all()), "the embeddings hold NaN or infinity")


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidRequestError(complaint, param="prompt")


def _check_ids(ids: Iterable[int], spec: DecoderSpec, param: str) -> None:
    for token in ids:
        if not 0 <= token < spec.vocab_size:
            raise InvalidRequestError(
                f"token {token} is outside the vocabulary of {spec.vocab_size}", param=param
            )
