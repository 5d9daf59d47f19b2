"""One run of `stapes bench serve`: wait, warm up, profile, measure, report."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import aiohttp
from rich.console import Console
from rich.progress import Progress

from stapes.bench.client import Target, describe_http_error
from stapes.bench.datasets import DatasetOptions, select_samples
from stapes.bench.load import Interrupted, LoadOptions, Run, send, send_all
from stapes.bench.metrics import MetricOptions, TokenCounter, compute_metrics, format_table
from stapes.bench.results import OutputOptions
from stapes.bench.samples import Sample
from stapes.errors import StapesError
from stapes.models.names import hub_name

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1  # between two readiness checks
# A live session lasts as long as its audio, so the readiness check and the warm-ups send only this much.
_LIVE_WARM_UP_SECONDS = 3
# Writing a trace can take minutes.
_PROFILER_SECONDS = {"start": 120, "stop": 3600}
_MAX_ERRORS_LISTED = 5


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """All the flags of `stapes bench serve`."""

    target: Target
    dataset: DatasetOptions
    load: LoadOptions
    metrics: MetricOptions
    output: OutputOptions
    model: str | None = None
    served_name: str | None = None
    tokenizer: str | None = None
    counts_tokens: bool = True
    ready_seconds: float = 0
    warm_ups: int = 0
    profile: bool = False
    shows_progress: bool = True
    id_prefix: str = "bench-"
    label: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)


async def run_benchmark(config: BenchmarkConfig) -> Run:
    """Run the benchmark, print its table and save its files. An interrupted run is reported too."""
    config.output.prepare(config.dataset.path)
    samples = select_samples(config.dataset)
    if not config.target.gives_transcripts and any(sample.clip.text is not None for sample in samples):
        log.info("There is no error rate, as the replies are translations or subtitles")
        samples = [replace(sample, clip=replace(sample.clip, text=None)) for sample in samples]
    scored = sum(sample.clip.text is not None for sample in samples)
    seconds = sum(sample.seconds for sample in samples)
    log.info("%d requests with %.1f s of audio; %d have a reference text", len(samples), seconds, scored)

    warm_up_sample = samples[0]
    if config.target.backend == "openai-realtime":
        warm_up_sample = warm_up_sample.truncated(_LIVE_WARM_UP_SECONDS)
    async with config.target.session() as http:
        model, target = await _wait_until_ready(http, config, warm_up_sample)
        tokenizer = (config.tokenizer or model) if config.counts_tokens else None
        counter = TokenCounter(tokenizer, from_hub=config.dataset.source == "hf")
        warm_up_load = LoadOptions(concurrency=config.load.concurrency)
        warm_up = await send_all(http, target, [warm_up_sample] * config.warm_ups, warm_up_load, "warm-up-")
        if warm_up.errors:
            log.warning("A warm-up request failed: %s", warm_up.errors[0])

        def report(run: Run) -> None:
            result = _describe_run(config, model, tokenizer, len(run.outcomes))
            result |= compute_metrics(run, counter, config.metrics)
            try:
                config.output.save(result, config.metadata, run)
            finally:
                print(format_table(result, config.metrics), flush=True)
            for error in list(dict.fromkeys(run.errors))[:_MAX_ERRORS_LISTED]:
                log.warning("%d failed: %s", run.errors.count(error), error)

        profiling = config.profile and await _call_profiler(http, target, "start")
        try:
            report(run := await _measure(http, target, samples, config))
        except Interrupted as interruption:
            log.warning("Interrupted after %d requests were sent", len(interruption.run.outcomes))
            if interruption.run.outcomes:
                report(interruption.run)
            raise
        finally:
            if profiling:
                await _call_profiler(http, target, "stop")
    return run


async def _wait_until_ready(
    http: aiohttp.ClientSession, config: BenchmarkConfig, sample: Sample
) -> tuple[str, Target]:
    """Retry until the server answers. Returns the model's path, and the target with its served name."""
    deadline = time.monotonic() + config.ready_seconds
    if config.ready_seconds:
        log.info("Waiting up to %g s for %s to answer", config.ready_seconds, config.target.base_url)
    problem = "it did not answer"
    while True:
        try:
            async with asyncio.timeout(deadline - time.monotonic() if config.ready_seconds else None):
                name, model = await _model_names(http, config)
                target = replace(
                    config.target, fields={"model": config.served_name or name} | config.target.fields
                )
                if not config.ready_seconds:
                    return model, target
                problem = (await send(http, target, sample, "ready")).error
                if not problem:
                    return model, target
            # Waiting does not fix a wrong key, model or field.
            if problem.startswith("HTTP 4") and not problem.startswith(("HTTP 408", "HTTP 429")):
                raise StapesError(f"{target.base_url} refuses the first request: {problem}")
        except TimeoutError:
            pass
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            problem = f"its models cannot be listed, so give --model ({error})"
        if time.monotonic() + _RETRY_SECONDS >= deadline:
            raise StapesError(f"{config.target.base_url} is not ready: {problem}")
        await asyncio.sleep(_RETRY_SECONDS)


async def _model_names(http: aiohttp.ClientSession, config: BenchmarkConfig) -> tuple[str, str]:
    """The name by which the server knows the model, and the model's path."""
    if not config.model:
        card = (await _model_cards(http, config.target))[0]
        return card["id"], card.get("root") or card["id"]
    full = hub_name(config.model)
    # Other servers know a short name such as `tiny` only if they were told to serve the model under it.
    if full != config.model and not config.served_name:
        with suppress(aiohttp.ClientResponseError, ValueError, LookupError, TypeError):
            if any(card["id"] == config.model for card in await _model_cards(http, config.target)):
                return config.model, config.model
    return full, config.model


async def _model_cards(http: aiohttp.ClientSession, target: Target) -> Any:
    async with http.get(f"{target.base_url}/v1/models") as reply:
        if reply.status in (401, 403):
            raise StapesError(f"{target.base_url} wants a key, or another one; set OPENAI_API_KEY")
        reply.raise_for_status()
        return (await reply.json())["data"]


async def _measure(
    http: aiohttp.ClientSession, target: Target, samples: list[Sample], config: BenchmarkConfig
) -> Run:
    console = Console(stderr=True)
    hidden = not (config.shows_progress and console.is_terminal)
    with Progress(console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("Requests", total=len(samples))
        return await send_all(
            http, target, samples, config.load, config.id_prefix, lambda _: bar.advance(task)
        )


async def _call_profiler(http: aiohttp.ClientSession, target: Target, verb: str) -> bool:
    """Start or stop the server's profiler, and return whether that worked. A failure is only logged."""
    timeout = aiohttp.ClientTimeout(_PROFILER_SECONDS[verb])
    try:
        async with http.post(f"{target.base_url}/{verb}_profile", timeout=timeout) as reply:
            problem = "" if reply.ok else await describe_http_error(reply)
    except (aiohttp.ClientError, OSError) as error:
        problem = str(error) or type(error).__name__
    if problem:
        log.warning("The profiler did not %s: %s", verb, problem)
    else:
        log.info("The profiler has %s", "started" if verb == "start" else "stopped")
    return not problem


def _describe_run(config: BenchmarkConfig, model: str, tokenizer: str | None, count: int) -> dict[str, Any]:
    load = config.load
    ramp = zip(("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"), load.ramp or (), strict=False)
    return {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "endpoint_type": config.target.backend,
        "backend": config.target.backend,
        "label": config.label,
        "model_id": model,
        "tokenizer_id": tokenizer,
        "num_prompts": count,
        # JSON has no infinity.
        "request_rate": "inf" if load.rate == math.inf else load.rate,
        "burstiness": "inf" if load.burstiness == math.inf else load.burstiness,
        "max_concurrency": load.concurrency,
        **dict(ramp),
    }
