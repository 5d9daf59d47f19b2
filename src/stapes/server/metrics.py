"""What /metrics reports, and the same in brief for the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from stapes.engine.metrics.stats import COUNTERS, FINISH_REASONS, GAUGES, HISTOGRAMS, Stats
from stapes.server.registry import ModelRegistry
from stapes.server.served_model import ServedModel
from stapes.server.state import ServerState

log = logging.getLogger(__name__)

_LABELS = ["model_name", "engine"]


def make_collectors(state: ServerState) -> CollectorRegistry:
    """Returns the metrics of the engines, the live sessions and this process."""
    collectors = CollectorRegistry()
    collectors.register(_EngineCollector(state.registry))
    ProcessCollector(registry=collectors)
    state.sessions.register_metrics(collectors)
    return collectors


class _Replica(NamedTuple):
    labels: list[str]
    stats: Stats
    restarts: int


class _EngineCollector(Collector):
    """Reads each replica's statistics when /metrics is scraped."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        replicas = [
            _Replica([model.name, str(index)], client.stats(), client.deaths)
            for model in self._models
            for index, client in enumerate(model.engine.replicas)
        ]
        for kind, descriptions in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, description in descriptions.items():
                values = [(replica.labels, replica.stats[name]) for replica in replicas]
                yield _family(kind, f"vllm:{name}", description, values)
        yield from self._own_counters(replicas)

        finished = CounterMetricFamily(
            "vllm:request_success", "Sequences that ended", labels=[*_LABELS, "finished_reason"]
        )
        for replica in replicas:
            for reason in FINISH_REASONS:
                finished.add_metric([*replica.labels, reason], replica.stats[reason])
        yield finished

        for name, (description, bounds) in HISTOGRAMS.items():
            edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
            histogram = HistogramMetricFamily(f"vllm:{name}", description, labels=_LABELS)
            for replica in replicas:
                buckets = list(zip(edges, replica.stats.counts_up_to_bounds(name), strict=True))
                histogram.add_metric(replica.labels, buckets, replica.stats[name])
            yield histogram

    def _own_counters(self, replicas: list[_Replica]) -> Iterator[Metric]:
        """The counters that vLLM lacks. The web process keeps the first two, so they go under engine 0."""
        yield _family(
            CounterMetricFamily,
            "stapes:audio_seconds",
            "Audio transcribed, or taken into prompts",
            [([model.name, "0"], model.audio_seconds) for model in self._models],
        )
        yield _family(
            CounterMetricFamily,
            "stapes:fallbacks",
            "Further attempts at doubtful or missing text",
            [([model.name, "0"], model.transcriber.stats.fallbacks) for model in self._models],
        )
        yield _family(
            CounterMetricFamily,
            "stapes:isolated_failures",
            "Sequences that failed or crashed the engine alone",
            [(replica.labels, replica.stats["error"]) for replica in replicas],
        )
        yield _family(
            CounterMetricFamily,
            "stapes:engine_restarts",
            "Engines that died or hung",
            [(replica.labels, replica.restarts) for replica in replicas],
        )


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    values: list[tuple[list[str], float]],
) -> Metric:
    family = kind(name, description, labels=_LABELS)
    for labels, value in values:
        family.add_metric(labels, value)
    return family


async def log_throughput(model: ServedModel, interval: float) -> None:
    """Logs a line for each interval in which there was work."""
    last_totals, last_time = [0.0, 0.0, 0.0], time.monotonic()
    while True:
        await asyncio.sleep(interval)
        stats, now = model.engine.stats(), time.monotonic()
        totals = [model.audio_seconds, stats["prompt_tokens"], stats["generation_tokens"]]
        if totals != last_totals or stats["num_requests_running"]:
            log.info(
                "RTFx: %.1f, Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
                "Running: %d reqs, Waiting: %d reqs, KV cache usage: %.1f%%",
                *((new - old) / (now - last_time) for new, old in zip(totals, last_totals, strict=True)),
                stats["num_requests_running"],
                stats["num_requests_waiting"],
                100 * stats["kv_cache_usage_perc"],
            )
        last_totals, last_time = totals, now
