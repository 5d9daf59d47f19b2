"""The stepper of transducers: it encodes new clips, and decodes them together with those under way."""

import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np
import torch

from stapes.engine.hotwords.trie import Trie, make_trie
from stapes.engine.messages import AudioRequest, EngineOutput, Failure, Report
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import ErrorHandler, failure_from
from stapes.engine.transducer.hotword_search import HotwordSearch
from stapes.engine.transducer.search import Transcription, make_search
from stapes.engine.waiting import WaitingLine
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import TransducerFamily
from stapes.models.transducer import CtcModel, Encoded, TdtModel
from stapes.ops.devices import CPU
from stapes.utils.priority import LONG, Turns, kind_of

_SHIFT_STEP_SAMPLES = 160


@dataclass(frozen=True)
class Limits:
    max_sequences: int
    # The encoder's rows in one step, unless a single clip has more. More rows share one reading of the
    # weights, and keep other requests waiting for longer.
    rows_per_step: int
    # While clips wait, a step decodes only so far. The rest is done in the next, in a larger batch.
    choices_per_step: int = 64


@dataclass(eq=False)
class _Job:
    request: AudioRequest
    sent_at: float
    hotwords: Trie | None
    started_at: float = 0.0
    encoded_at: float = 0.0
    shifts: list[int] = field(default_factory=list)  # of its rows, in samples
    transcription: Transcription | None = None  # once it has been started


class TransducerStepper:
    """If a step raises, each of its requests is run again by itself.

    On a CPU, the windows of long recordings are encoded a layer in each step, to let urgent clips pass.
    """

    request_type = AudioRequest

    def __init__(
        self,
        family: TransducerFamily,
        model: TdtModel | CtcModel,
        limits: Limits,
        device: torch.device,
        shared_state: SharedState | None = None,
        on_error: ErrorHandler = lambda error: None,
    ) -> None:
        self._family, self._model, self._limits, self._on_error = family, model, limits, on_error
        self._shared_state = shared_state or SharedState()
        self._stats = self._shared_state.stats
        with torch.inference_mode():
            self._search = make_search(
                model, limits.max_sequences, family.encoder_rows(family.window_samples), device
            )
        self._hotword_search = HotwordSearch(model, device)
        self._jobs: dict[int, _Job] = {}
        self._waiting: WaitingLine[_Job] = WaitingLine()
        self._on_cpu, self._turns = device == CPU, Turns()
        self._encoding: list[_Job] = []
        self._layers: Generator[None, None, Encoded] | None = None  # their encoder
        self._suspects: deque[_Job] = deque()  # each runs alone, so that a fault can be traced to it
        self._running: list[_Job] = []
        self._reports: list[Report] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._reports)

    def add(self, request: AudioRequest) -> None:
        try:
            self._check(request)
            hotwords = make_trie(request.boosts, self._family.vocab_size) if request.boosts else None
        except InvalidRequestError as error:
            self._reports.append(failure_from(request.id, error))
            return
        job = self._jobs[request.id] = _Job(request, request.sent_at or time.monotonic(), hotwords)
        if request.isolated:
            self._suspects.append(job)
        else:
            self._waiting.add(job)

    def _check(self, request: AudioRequest) -> None:
        if len(request.audio.pcm) % 4 or not 0 < len(request.audio.samples) <= self._family.window_samples:
            raise InvalidRequestError(f"a clip must have 1 to {self._family.window_samples} samples")
        if not np.isfinite(request.audio.samples).all():
            raise InvalidRequestError("the audio has NaN or infinity")

    def abort(self, request_id: int) -> None:
        if job := self._jobs.get(request_id):
            self._remove(job, "abort")

    @torch.inference_mode()
    def step(self) -> list[Report]:
        if self._suspects and not self._running:
            self._run([self._suspects.popleft()], to_the_end=True)
        elif self._suspects:
            self._run([], to_the_end=True)
        elif self._jobs:
            self._take_turn()
        self._set_gauges()
        reports, self._reports = self._reports, []
        return reports

    def _take_turn(self) -> None:
        started = [job.request.priority for job in (*self._running, *self._encoding)]
        is_long = self._on_cpu and kind_of(self._turns.take([*started, *self._waiting.priorities])) == LONG
        if is_long and not self._encoding:
            self._encoding, self._layers = self._admit(long=True), None
        if is_long and self._encoding:
            self._encode_layer()
        else:
            self._run(self._admit(long=False), to_the_end=not self._waiting)

    def _admit(self, *, long: bool) -> list[_Job]:
        """Take the next clips, for as long as they are, or are not, to be encoded in layers."""
        admitted: list[_Job] = []
        rows, started = 0, [job.request.priority for job in (*self._running, *self._encoding)]
        while self._waiting and len(started) + len(admitted) < self._limits.max_sequences:
            job = self._waiting.peek(started)
            rows += self._num_rows(job)
            is_long = self._on_cpu and kind_of(job.request.priority) == LONG
            if is_long != long or (admitted and rows > self._limits.rows_per_step):
                break
            admitted.append(self._waiting.pop(started))
            job.started_at = time.monotonic()
        return admitted

    def _encode_layer(self) -> None:
        jobs = self._encoding
        self._shared_state.set_running([job.request.id for job in jobs])
        self._layers = self._layers or self._model.encode_in_layers([job.request.audio for job in jobs])
        try:
            next(self._layers)
        except StopIteration as end:
            self._encoding = []
            self._run(jobs, end.value, to_the_end=not self._waiting)
        except Exception as error:
            self._on_error(error)
            self._encoding = []
            self._suspects += jobs

    def _run(self, admitted: list[_Job], encoded: Encoded | None = None, *, to_the_end: bool) -> None:
        self._running += admitted
        self._shared_state.set_running([job.request.id for job in self._running])
        self._set_gauges()
        try:
            if admitted:
                self._start(admitted, encoded)
            self._decode(to_the_end=to_the_end)
        except Exception as error:
            self._on_error(error)
            if len(self._running) == 1:
                self._fail(self._running[0], failure_from(self._running[0].request.id, error))
            for job in self._running:
                self._release(job)
                self._suspects.append(job)
            self._running = []

    def _start(self, jobs: list[_Job], encoded: Encoded | None) -> None:
        started_at, transcriptions = time.monotonic(), []
        rows, shifts = encoded or self._model.encode([job.request.audio for job in jobs])
        all_shifts, first = self._in_samples(shifts), 0
        for job in jobs:
            request, num_rows = job.request, self._num_rows(job)
            job.shifts = all_shifts[first : (first := first + num_rows)]
            job.transcription = Transcription(num_rows, request.max_tokens, job.hotwords)
            transcriptions.append(job.transcription)
        if any(each.hotwords for each in transcriptions):
            for each, own in zip(
                transcriptions, rows.split([t.num_rows for t in transcriptions]), strict=True
            ):
                (self._hotword_search if each.hotwords else self._search).start([each], own)
        else:
            self._search.start(transcriptions, rows)
        self._stats["prompt_tokens"] += len(rows)
        self._stats.observe("iteration_tokens_total", len(rows))
        for job in jobs:
            job.started_at, job.encoded_at = job.started_at or started_at, time.monotonic()

    def _in_samples(self, shifts: torch.Tensor | None) -> list[int]:
        """Rounding to 10 ms hides the last bits, which depend on a clip's place in the batch."""
        if shifts is None:
            return []
        steps = (shifts * (self._family.row_samples / _SHIFT_STEP_SAMPLES)).nan_to_num().round()
        return [int(step) * _SHIFT_STEP_SAMPLES for step in steps.tolist()]

    def _decode(self, *, to_the_end: bool) -> None:
        choices = 0
        while True:
            for job in [*self._running]:
                assert job.transcription
                if job.transcription.finish_reason:
                    self._finish(job, job.transcription)
            if not self._running or (choices >= self._limits.choices_per_step and not to_the_end):
                return
            self._search.advance()
            self._hotword_search.advance()
            choices += 1

    def _finish(self, job: _Job, result: Transcription) -> None:
        assert result.finish_reason
        request, size = job.request, self._family.row_samples
        if not result.is_finite:
            self._fail(job, Failure(request.id, "the model's output was not finite; try --dtype float32"))
            return
        end = len(request.audio.samples)
        self._reports.append(
            EngineOutput(
                request.id,
                tokens=tuple(result.tokens),
                logprobs=tuple(result.logprobs),
                finish_reason=result.finish_reason,
                spans=tuple((min(start * size, end), min(stop * size, end)) for start, stop in result.spans),
                shifts=tuple(job.shifts[start] for start, _ in result.spans) if job.shifts else (),
            )
        )
        self._count(job, result)
        self._remove(job, result.finish_reason)

    def _count(self, job: _Job, result: Transcription) -> None:
        now, tokens = time.monotonic(), len(result.tokens)
        self._stats["generation_tokens"] += tokens
        for name, value in (
            ("time_to_first_token_seconds", now - job.sent_at),  # All tokens are sent together.
            ("e2e_request_latency_seconds", now - job.sent_at),
            ("request_queue_time_seconds", job.started_at - job.sent_at),
            ("request_inference_time_seconds", now - job.started_at),
            ("request_prefill_time_seconds", job.encoded_at - job.started_at),
            ("request_decode_time_seconds", now - job.encoded_at),
            ("request_time_per_output_token_seconds", (now - job.encoded_at) / max(tokens, 1)),
            ("request_prompt_tokens", result.num_rows),
            ("request_generation_tokens", tokens),
        ):
            self._stats.observe(name, value)

    def _fail(self, job: _Job, failure: Failure) -> None:
        self._reports.append(failure)
        self._remove(job, "error")

    def _remove(self, job: _Job, reason: str) -> None:
        del self._jobs[job.request.id]
        self._release(job)
        self._stats[reason] += 1
        if job in self._running:
            self._running.remove(job)
        elif job in self._suspects:
            self._suspects.remove(job)
        elif job in self._encoding:
            self._encoding.remove(job)
            while self._encoding:  # The others begin again.
                self._waiting.put_back(self._encoding.pop())
        else:
            self._waiting.remove(job)
        self._set_gauges()

    def _release(self, job: _Job) -> None:
        if job.transcription:
            self._search.drop(job.transcription)
            self._hotword_search.drop(job.transcription)

    def _set_gauges(self) -> None:
        self._stats["num_requests_running"] = running = len(self._running) + len(self._encoding)
        self._stats["num_requests_waiting"] = len(self._jobs) - running

    def _num_rows(self, job: _Job) -> int:
        return self._family.encoder_rows(len(job.request.audio.samples))
