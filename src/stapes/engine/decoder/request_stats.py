"""The counts and latencies that each sequence adds to the engine's statistics."""

import time

from stapes.engine.decoder.sequence import Sequence
from stapes.engine.metrics.stats import Stats
from stapes.models.prompt import Audio


class RequestStats:
    def __init__(self, sequence: Sequence, stats: Stats) -> None:
        self._sequence = sequence
        self._stats = stats
        self._sent_at = sequence.request.sent_at or time.monotonic()
        self._scheduled_at = self._first_token_at = self._last_token_at = 0.0  # 0 until it has happened
        self._tokens_counted = len(sequence.request.forced)

    def on_scheduled(self, now: float, *, prefix_caching: bool) -> None:
        """Count the prompt, the first time that the sequence is in a step."""
        if self._scheduled_at:
            return
        self._scheduled_at, sequence, stats = now, self._sequence, self._stats
        stats["prompt_tokens"] += sequence.prompt_length
        if prefix_caching and not sequence.cross_rows:
            clips = [span for span, part in sequence.inserts.items() if isinstance(part, Audio)]
            stats["prefix_cache_queries"] += sequence.prompt_length
            stats["prefix_cache_hits"] += sequence.num_computed
            stats["mm_cache_queries"] += len(clips)
            stats["mm_cache_hits"] += sum(span.stop <= sequence.num_computed for span in clips)

    def on_stepped(self, now: float) -> None:
        """Count the tokens that the sequence has generated since the last call, if any."""
        if (new_tokens := self._sequence.num_generated - self._tokens_counted) <= 0:
            return
        self._tokens_counted += new_tokens
        self._stats["generation_tokens"] += new_tokens
        if self._first_token_at:
            self._stats.observe("inter_token_latency_seconds", now - self._last_token_at)
        else:
            self._stats.observe("time_to_first_token_seconds", now - self._sent_at)
            self._first_token_at = now
        self._last_token_at = now

    def on_finished(self, reason: str) -> None:
        """`reason` is one of `FINISH_REASONS`. Only sequences that ran to their end add latencies."""
        self._stats[reason] += 1
        if reason in ("abort", "error"):
            return
        now = time.monotonic()
        decode_seconds = now - self._first_token_at
        tokens = self._sequence.num_generated - len(self._sequence.request.forced)
        for name, value in (
            ("e2e_request_latency_seconds", now - self._sent_at),
            ("request_queue_time_seconds", self._scheduled_at - self._sent_at),
            ("request_inference_time_seconds", now - self._scheduled_at),
            ("request_prefill_time_seconds", self._first_token_at - self._scheduled_at),
            ("request_decode_time_seconds", decode_seconds),
            ("request_time_per_output_token_seconds", decode_seconds / max(tokens - 1, 1)),
            ("request_prompt_tokens", self._sequence.prompt_length),
            ("request_generation_tokens", tokens),
        ):
            self._stats.observe(name, value)
