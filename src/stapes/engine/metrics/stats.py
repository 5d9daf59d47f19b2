"""The engine's counts and timings, under vLLM's names. They lie in shared memory, so reporting is free."""

from array import array
from bisect import bisect_left
from itertools import accumulate

# The upper bounds of the histograms' buckets.
_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKENS = tuple(digit * 10**power for power in range(5) for digit in (1, 2, 5))

GAUGES = {
    "num_requests_running": "Sequences in the running batch",
    "num_requests_waiting": "Sequences that wait for a place in the batch",
    "kv_cache_usage_perc": "The share of the cache that is in use, from 0 to 1",
}
COUNTERS = {
    "prompt_tokens": "Positions of prompts",
    "generation_tokens": "Tokens generated",
    "num_preemptions": "Sequences that gave up their pages, to be computed again",
    "prefix_cache_queries": "Positions of prompts that were looked up",
    "prefix_cache_hits": "Positions of prompts that were found",
    "mm_cache_queries": "Clips that were looked up",
    "mm_cache_hits": "Clips that lay within a prefix that was found",
}
FINISH_REASONS = ("stop", "length", "repetition", "abort", "error")
HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {
    "time_to_first_token_seconds": ("From a sequence's sending to its first token", _SECONDS),
    "inter_token_latency_seconds": ("Between two tokens of a sequence", _SECONDS),
    "request_time_per_output_token_seconds": (
        "A sequence's mean time for each token after the first",
        _SECONDS,
    ),
    "e2e_request_latency_seconds": ("From a sequence's sending to its end", _SECONDS),
    "request_queue_time_seconds": ("From a sequence's sending to its first step", _SECONDS),
    "request_inference_time_seconds": ("From a sequence's first step to its end", _SECONDS),
    "request_prefill_time_seconds": ("From a sequence's first step to its first token", _SECONDS),
    "request_decode_time_seconds": ("From a sequence's first token to its end", _SECONDS),
    "request_prompt_tokens": ("Positions in a sequence's prompt", _TOKENS),
    "request_generation_tokens": ("Tokens that a sequence generated", _TOKENS),
    "iteration_tokens_total": ("Positions computed in a step", _TOKENS),
}

# A histogram has its sum, a count for each bound and one for the rest.
_SIZES = dict.fromkeys([*GAUGES, *COUNTERS, *FINISH_REASONS], 1) | {
    name: len(bounds) + 2 for name, (_, bounds) in HISTOGRAMS.items()
}
_OFFSETS = dict(zip(_SIZES, accumulate(_SIZES.values(), initial=0), strict=False))
STATS_BYTES = 8 * sum(_SIZES.values())


class Stats:
    """The values of all gauges, counters, finish reasons and histograms above, by name."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self._values = (memory or memoryview(bytearray(STATS_BYTES))).cast("d")

    def __getitem__(self, name: str) -> float:
        return self._values[_OFFSETS[name]]

    def __setitem__(self, name: str, value: float) -> None:
        self._values[_OFFSETS[name]] = value

    def observe(self, name: str, value: float) -> None:
        offset = _OFFSETS[name]
        self._values[offset] += value
        self._values[offset + 1 + bisect_left(HISTOGRAMS[name][1], value)] += 1

    def counts_up_to_bounds(self, name: str) -> list[float]:
        """A histogram's cumulative counts. The last counts all observations, and `self[name]` sums them."""
        return list(accumulate(self._values[_OFFSETS[name] + 1 : _OFFSETS[name] + _SIZES[name]]))

    def clear(self) -> None:
        self._values.cast("B")[:] = bytes(STATS_BYTES)

    @staticmethod
    def total(replicas: list["Stats"]) -> "Stats":
        """Over several replicas: the sums, but the mean of the cache's usage."""
        sums = array("d", map(sum, zip(*(stats._values for stats in replicas), strict=True)))
        total = Stats(memoryview(sums).cast("B"))
        total["kv_cache_usage_perc"] /= len(replicas)
        return total

    def plus(self, earlier: "Stats") -> "Stats":
        """These, plus the counts of engines that have ended, whose gauges no longer hold."""
        total = Stats.total([self, earlier])
        for name in GAUGES:
            total[name] = self[name]
        return total
