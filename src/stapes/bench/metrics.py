"""A run's metrics, under vLLM's keys and definitions, and their table."""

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
# The per-request lists that only --save-detailed writes.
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
    """Which latencies to report, at which percentiles, and the limits that define goodput."""

    times: Sequence[str] = ("ttft", "tpot", "itl")
    percentiles: Sequence[float] = (99,)
    goodput_ms: Mapping[str, float] = field(default_factory=dict)

    def statistics(self) -> Iterator[tuple[str, str]]:
        """The key and label of each statistic that has a row in the table."""
        yield from (("mean", "Mean"), ("median", "Median"))
        yield from ((f"p{percentile:g}", f"P{percentile:g}") for percentile in self.percentiles)


class TokenCounter:
    """Counts tokens as vLLM's client does, so that the two clients' results can be compared.

    Input is the prompt's text alone. Output is what the server reports, or else the tokens of the text.
    """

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
        self._default_prompt = _WHISPER_PROMPT if from_hub and is_whisper else ""

    def count_input(self, outcome: Outcome) -> int:
        if self._tokenizer is None:
            return outcome.input_tokens or 0
        return len(self._tokenizer.encode(outcome.sample.clip.prompt or self._default_prompt))

    def count_output(self, outcome: Outcome) -> int:
        if outcome.error:
            return 0
        if outcome.output_tokens:
            return outcome.output_tokens
        if self._tokenizer is None:
            return len(outcome.events)
        return len(self._tokenizer.encode(outcome.text, add_special_tokens=False))


def compute_metrics(run: Run, counter: TokenCounter, options: MetricOptions) -> dict[str, Any]:
    """Compute a run's metrics. All but the error rates cover only the requests that succeeded."""
    outcomes, answered = run.outcomes, run.answered
    input_lens, output_lens = [*map(counter.count_input, outcomes)], [*map(counter.count_output, outcomes)]
    times = [
        _request_times(outcome, tokens)
        for outcome, tokens in zip(outcomes, output_lens, strict=True)
        if not outcome.error
    ]
    total_input = sum(count for outcome, count in zip(outcomes, input_lens, strict=True) if not outcome.error)
    good = sum(
        all(
            1000 * seconds <= limit
            for name, limit in options.goodput_ms.items()
            for seconds in request_times[name]
        )
        for request_times in times
    )
    metrics = {
        "duration": run.seconds,
        "completed": len(answered),
        "failed": len(run.errors),
        "total_input_tokens": total_input,
        "total_output_tokens": sum(output_lens),
        "request_throughput": len(answered) / run.seconds,
        "request_goodput": good / run.seconds if options.goodput_ms else None,
        "output_throughput": sum(output_lens) / run.seconds,
        "total_token_throughput": (total_input + sum(output_lens)) / run.seconds,
        **_peaks(answered),
        "rtfx": run.rtfx,
        **error_rates([outcome.sample.clip for outcome in outcomes], [outcome.text for outcome in outcomes]),
        "input_lens": input_lens,
        "output_lens": output_lens,
        "ttfts": [outcome.ttft for outcome in outcomes],
        "itls": [*map(_inter_token_latencies, outcomes)],
        "latencies": [outcome.latency for outcome in outcomes],
        "start_times": [outcome.start for outcome in outcomes],
        "queue_times": [outcome.queued for outcome in outcomes],
        "generated_texts": [outcome.text for outcome in outcomes],
        "references": [outcome.sample.clip.text for outcome in outcomes],
        "errors": [outcome.error for outcome in outcomes],
    }
    for name in options.times:
        ms = 1000 * np.array([seconds for request_times in times for seconds in request_times[name]] or [0.0])
        values = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        values |= {f"p{percentile:g}": np.percentile(ms, percentile) for percentile in options.percentiles}
        metrics |= {f"{statistic}_{name}_ms": float(value) for statistic, value in values.items()}
    return metrics


def _inter_token_latencies(outcome: Outcome) -> list[float]:
    return [later - earlier for earlier, later in pairwise(outcome.events)]


def _request_times(outcome: Outcome, tokens: int) -> dict[str, list[float]]:
    return {
        "ttft": [outcome.ttft],
        "tpot": [(outcome.latency - outcome.ttft) / (tokens - 1)] if tokens > 1 else [],
        "itl": _inter_token_latencies(outcome),
        "e2el": [outcome.latency],
        "client_queue_time": [outcome.queued],
        "e2el_including_client_queue": [outcome.queued + outcome.latency],
        "word_delay": outcome.word_delays,
        "final_delay": [] if outcome.final_delay is None else [outcome.final_delay],
    }


def _peaks(answered: list[Outcome]) -> dict[str, float]:
    """The most tokens and open requests in any whole second, counted from the first request's start."""
    origin = min((outcome.start for outcome in answered), default=0)
    frames = Counter(int(outcome.start + event - origin) for outcome in answered for event in outcome.events)
    requests = Counter(
        second
        for outcome in answered
        for second in range(int(outcome.start - origin), int(outcome.start + outcome.latency - origin) + 1)
    )
    return {
        "max_output_tokens_per_s": float(max(frames.values(), default=0)),
        "max_concurrent_requests": max(requests.values(), default=0),
    }


def format_table(result: Mapping[str, Any], options: MetricOptions) -> str:
    """Lay out a result as `vllm bench serve` prints it."""

    def row(label: str, value: float) -> str:
        return f"{label + ':':<40} {value:<10{'' if isinstance(value, int) else '.2f'}}"

    shown = {**result, "max_concurrent_requests": float(result["max_concurrent_requests"])}
    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [row(label, shown[key]) for key, label in _ROWS.items() if shown.get(key) not in (None, "inf")]
    for key, (name, title) in TIMES.items():
        if key in options.times:
            lines.append(f"{title:-^{_WIDTH}}")
            lines += [
                row(f"{label} {name} (ms)", result[f"{statistic}_{key}_ms"])
                for statistic, label in options.statistics()
            ]
    return "\n".join([*lines, "=" * _WIDTH])
