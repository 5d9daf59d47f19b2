"""GET /metrics, and the same in brief for the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from itertools import product

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from stapes.engine.metrics.stats import COUNTERS, FINISH_REASONS, GAUGES, HISTOGRAMS
from stapes.server.state import Service

log = logging.getLogger(__name__)

_LABELS = ["model_name", "engine"]


def metrics_route(service: Service, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter()
    registry.register(_EngineCollector(service))
    ProcessCollector(registry=registry)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _audio_seconds(service: Service) -> float:
    return service.transcriber.tally.audio_seconds + service.generator.prompts.audio_seconds


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service = self._service
        clients = service.transcriber.engine.clients
        stats = [client.stats() for client in clients]
        labels = [[service.names.first, str(index)] for index in range(len(clients))]
        gauges, counters = (
            [(f"vllm:{name}", meaning, [each[name] for each in stats]) for name, meaning in listed.items()]
            for listed in (GAUGES, COUNTERS)
        )
        # The first two are the web process's, and go under the first engine.
        counters += [
            ("stapes:audio_seconds", "Audio transcribed, or taken into prompts", [_audio_seconds(service)]),
            (
                "stapes:fallbacks",
                "Further attempts at doubtful or missing text",
                [service.transcriber.tally.fallbacks],
            ),
            (
                "stapes:isolated_failures",
                "Sequences that failed or crashed the engine alone",
                [each["error"] for each in stats],
            ),
            ("stapes:engine_restarts", "Engines that died or hung", [client.deaths for client in clients]),
        ]
        for kind, listed in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, meaning, values in listed:
                family = kind(name, meaning, labels=_LABELS)
                for own_labels, value in zip(labels, values, strict=False):
                    family.add_metric(own_labels, value)
                yield family
        engines = list(zip(labels, stats, strict=True))
        ended = CounterMetricFamily(
            "vllm:request_success", "Sequences that ended", labels=[*_LABELS, "finished_reason"]
        )
        for (own_labels, own), reason in product(engines, FINISH_REASONS):
            ended.add_metric([*own_labels, reason], own[reason])
        yield ended
        for name, (meaning, bounds) in HISTOGRAMS.items():
            edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
            histogram = HistogramMetricFamily(f"vllm:{name}", meaning, labels=_LABELS)
            for own_labels, own in engines:
                counts = own.counts_up_to_bounds(name)
                histogram.add_metric(own_labels, list(zip(edges, counts, strict=True)), own[name])
            yield histogram


async def log_throughput(service: Service, interval: float) -> None:
    """A line for each interval in which there was work."""
    engine = service.transcriber.engine
    before, then = [0.0, 0.0, 0.0], time.monotonic()
    while True:
        await asyncio.sleep(interval)
        stats, now = engine.stats(), time.monotonic()
        totals = [_audio_seconds(service), stats["prompt_tokens"], stats["generation_tokens"]]
        if totals != before or stats["num_requests_running"]:
            log.info(
                "RTFx: %.1f, Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
                "Running: %d reqs, Waiting: %d reqs, KV cache usage: %.1f%%",
                *((total - earlier) / (now - then) for total, earlier in zip(totals, before, strict=True)),
                stats["num_requests_running"],
                stats["num_requests_waiting"],
                100 * stats["kv_cache_usage_perc"],
            )
        before, then = totals, now
