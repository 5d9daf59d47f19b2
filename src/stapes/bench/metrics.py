"""A run's figures, under vLLM's keys and definitions, and their table."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from stapes.bench.client import Outcome
from stapes.bench.load import Run
from stapes.bench.scoring import error_rates
from stapes.errors import StapesError
from stapes.models.files import ModelFiles
from stapes.models.text_tokenizer import TextTokenizer

log = logging.getLogger(__name__)

# vLLM counts this as the prompt of a hub data set's clip.
_WHISPER_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"

# key: its name in a row, and its section's title
TIMES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": ("E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"),
    "word_delay": ("Word Delay", "From a Word's End to Its Commit"),
    "final_delay": ("Final Delay", "From the Last Audio to the Final Text"),
}
GOODPUT_TIMES = ("ttft", "tpot", "e2el")
DETAILS = (
    "input_lens",
    "output_lens",
    "start_times",
    "ttfts",
    "itls",
    "generated_texts",
    "errors",
    "references",
)

_ROWS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "rtfx": "RTFx (Inverse Real-Time Factor)",
    "wer": "WER (%)",
    "cer": "CER (%)",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_WIDTH = 50


@dataclass(frozen=True)
class MetricOptions:
    times: Sequence[str] = ("ttft", "tpot", "itl")
    percentiles: Sequence[float] = (99,)
    goodput_ms: Mapping[str, float] = field(default_factory=dict)

    def statistics(self) -> Iterator[tuple[str, str]]:
        """The key and label of each that has a row."""
        yield from (("mean", "Mean"), ("median", "Median"))
        yield from ((f"p{percentile:g}", f"P{percentile:g}") for percentile in self.percentiles)


class TokenCounter:
    """Input is the prompt's text alone. Output is what the server reports, or else the text's tokens."""

    def __init__(self, tokenizer_name: str | None, *, from_hub: bool = False) -> None:
        self._tokenizer = None
        try:
            self._tokenizer = TextTokenizer(ModelFiles(tokenizer_name)) if tokenizer_name else None
        except StapesError as error:
            log.info(
                "There is no tokenizer, so input tokens are the server's count, audio included: %s", error
            )
        is_whisper = (
            self._tokenizer is not None and self._tokenizer.id_of("<|startoftranscript|>") is not None
        )
        self._usual_prompt = _WHISPER_PROMPT * (from_hub and is_whisper)

    def given(self, outcome: Outcome) -> int:
        if self._tokenizer is None:
            return outcome.input_tokens or 0
        return len(self._tokenizer.encode(outcome.sample.clip.prompt or self._usual_prompt))

    def generated(self, outcome: Outcome) -> int:
        if outcome.error:
            return 0
        if outcome.output_tokens:
            return outcome.output_tokens
        return len(self._tokenizer.encode(outcome.text, False) if self._tokenizer else outcome.events)


def compute_metrics(run: Run, counter: TokenCounter, wanted: MetricOptions) -> dict[str, Any]:
    """All but the error rates cover only the requests that succeeded."""
    outcomes, answered = run.outcomes, run.answered
    given, generated = [*map(counter.given, outcomes)], [*map(counter.generated, outcomes)]
    times = [_times(o, tokens) for o, tokens in zip(outcomes, generated, strict=True) if not o.error]
    tokens_in = sum(count for outcome, count in zip(outcomes, given, strict=True) if not outcome.error)
    good = sum(
        all(1000 * seconds <= limit for name, limit in wanted.goodput_ms.items() for seconds in own[name])
        for own in times
    )
    figures = {
        "duration": run.seconds,
        "completed": len(answered),
        "failed": len(run.errors),
        "total_input_tokens": tokens_in,
        "total_output_tokens": sum(generated),
        "request_throughput": len(answered) / run.seconds,
        "request_goodput": good / run.seconds if wanted.goodput_ms else None,
        "output_throughput": sum(generated) / run.seconds,
        "total_token_throughput": (tokens_in + sum(generated)) / run.seconds,
        **_peaks(answered),
        "rtfx": run.rtfx,
        **error_rates([o.sample.clip for o in outcomes], [o.text for o in outcomes]),
        "input_lens": given,
        "output_lens": generated,
        "ttfts": [o.ttft for o in outcomes],
        "itls": [*map(_gaps, outcomes)],
        "latencies": [o.latency for o in outcomes],
        "start_times": [o.start for o in outcomes],
        "queue_times": [o.queued for o in outcomes],
        "generated_texts": [o.text for o in outcomes],
        "references": [o.sample.clip.text for o in outcomes],
        "errors": [o.error for o in outcomes],
    }
    for name in wanted.times:
        ms = 1000 * np.array([seconds for own in times for seconds in own[name]] or [0.0])
        values = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        values |= {f"p{percentile:g}": np.percentile(ms, percentile) for percentile in wanted.percentiles}
        figures |= {f"{statistic}_{name}_ms": float(value) for statistic, value in values.items()}
    return figures


def _gaps(outcome: Outcome) -> list[float]:
    return [later - earlier for earlier, later in pairwise(outcome.events)]


def _times(outcome: Outcome, tokens: int) -> dict[str, list[float]]:
    return {
        "ttft": [outcome.ttft],
        "tpot": [(outcome.latency - outcome.ttft) / (tokens - 1)] if tokens > 1 else [],
        "itl": _gaps(outcome),
        "e2el": [outcome.latency],
        "client_queue_time": [outcome.queued],
        "e2el_including_client_queue": [outcome.queued + outcome.latency],
        "word_delay": outcome.word_delays,
        "final_delay": [] if outcome.final_delay is None else [outcome.final_delay],
    }


def _peaks(answered: list[Outcome]) -> dict[str, float]:
    """Over whole seconds from the first request's start."""
    origin = min((outcome.start for outcome in answered), default=0)
    frames = Counter(int(o.start + event - origin) for o in answered for event in o.events)
    requests = Counter(
        second
        for o in answered
        for second in range(int(o.start - origin), int(o.start + o.latency - origin) + 1)
    )
    return {
        "max_output_tokens_per_s": float(max(frames.values(), default=0)),
        "max_concurrent_requests": max(requests.values(), default=0),
    }


def format_table(result: Mapping[str, Any], wanted: MetricOptions) -> str:
    def row(label: str, value: float) -> str:
        return f"{label + ':':<40} {value:<10{'' if isinstance(value, int) else '.2f'}}"

    shown = {**result, "max_concurrent_requests": float(result["max_concurrent_requests"])}
    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [row(label, shown[key]) for key, label in _ROWS.items() if shown.get(key) not in (None, "inf")]
    for key, (name, title) in TIMES.items():
        if key in wanted.times:
            lines.append(f"{title:-^{_WIDTH}}")
            lines += [
                row(f"{label} {name} (ms)", result[f"{of}_{key}_ms"]) for of, label in wanted.statistics()
            ]
    return "\n".join([*lines, "=" * _WIDTH])
