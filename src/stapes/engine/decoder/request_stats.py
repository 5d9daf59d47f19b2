"""The counts and latencies that each sequence adds to the engine's statistics."""

import time

from stapes.engine.decoder.sequence import Sequence
from stapes.engine.metrics.stats import Stats
from stapes.models.prompt import Audio


class Timing:
    def __init__(self, sequence: Sequence, stats: Stats) -> None:
        self._sequence = sequence
        self._stats = stats
        self._sent = sequence.request.sent_at or time.monotonic()
        self._began = self._first_token = self._last_token = 0.0
        self._counted = len(sequence.request.forced)

    def runs(self, now: float, *, looked_up: bool) -> None:
        if self._began:
            return
        self._began, sequence, stats = now, self._sequence, self._stats
        stats["prompt_tokens"] += sequence.prompt_length
        if looked_up and not sequence.cross_rows:
            clips = [span for span, part in sequence.inserts.items() if isinstance(part, Audio)]
            stats["prefix_cache_queries"] += sequence.prompt_length
            stats["prefix_cache_hits"] += sequence.computed
            stats["mm_cache_queries"] += len(clips)
            stats["mm_cache_hits"] += sum(span.stop <= sequence.computed for span in clips)

    def has_stepped(self, now: float) -> None:
        if (new := self._sequence.generated - self._counted) <= 0:
            return
        self._counted += new
        self._stats["generation_tokens"] += new
        if self._first_token:
            self._stats.observe("inter_token_latency_seconds", now - self._last_token)
        else:
            self._stats.observe("time_to_first_token_seconds", now - self._sent)
        self._first_token, self._last_token = self._first_token or now, now

    def ends(self, reason: str) -> None:
        self._stats[reason] += 1
        if reason in ("abort", "error"):
            return
        now, first = time.monotonic(), self._first_token
        tokens = self._sequence.generated - len(self._sequence.request.forced)
        for name, value in (
            ("e2e_request_latency_seconds", now - self._sent),
            ("request_queue_time_seconds", self._began - self._sent),
            ("request_inference_time_seconds", now - self._began),
            ("request_prefill_time_seconds", first - self._began),
            ("request_decode_time_seconds", now - first),
            ("request_time_per_output_token_seconds", (now - first) / max(tokens - 1, 1)),
            ("request_prompt_tokens", self._sequence.prompt_length),
            ("request_generation_tokens", tokens),
        ):
            self._stats.observe(name, value)
