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

from stapes.bench.client import Target
from stapes.bench.clips import Sample
from stapes.bench.counting import TokenCounter
from stapes.bench.datasets import Selection, select_samples
from stapes.bench.figures import Wanted, figures_of, format_table
from stapes.bench.load import Interrupted, Pace, Run, send, send_all
from stapes.bench.results import Saving
from stapes.errors import StapesError
from stapes.models.names import hub_name

log = logging.getLogger(__name__)

_RETRY_SECONDS, _TRIAL_SECONDS = 1, 3
# Writing a trace can take minutes.
_PROFILER_SECONDS = {"start": 120, "stop": 3600}
_LISTED_ERRORS = 5


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    selection: Selection
    pace: Pace
    wanted: Wanted
    saving: Saving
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


async def run_benchmark(plan: Plan) -> Run:
    plan.saving.prepare(plan.selection.path)
    samples = select_samples(plan.selection)
    if not plan.target.gives_transcripts and any(sample.clip.text is not None for sample in samples):
        log.info("There is no error rate, as the replies are translations or subtitles")
        samples = [replace(sample, clip=replace(sample.clip, text=None)) for sample in samples]
    scored = sum(sample.clip.text is not None for sample in samples)
    seconds = sum(sample.seconds for sample in samples)
    log.info("%d requests with %.1f s of audio; %d have a reference text", len(samples), seconds, scored)

    # A live session lasts as long as its audio.
    trial = samples[0].opening(_TRIAL_SECONDS) if plan.target.backend == "openai-realtime" else samples[0]
    async with plan.target.session() as http:
        model, target = await _when_ready(http, plan, trial)
        tokenizer = (plan.tokenizer or model) if plan.counts_tokens else None
        counter = TokenCounter(tokenizer, from_hub=plan.selection.source == "hf")
        warm_up = Pace(concurrency=plan.pace.concurrency)
        for error in (await send_all(http, target, [trial] * plan.warm_ups, warm_up, "warm-up-")).errors[:1]:
            log.warning("A warm-up request failed: %s", error)

        def report(run: Run) -> None:
            result = _describe(plan, model, tokenizer, len(run.outcomes)) | figures_of(
                run, counter, plan.wanted
            )
            try:
                plan.saving.save(result, plan.metadata, run)
            finally:
                print(format_table(result, plan.wanted), flush=True)
            for error in list(dict.fromkeys(run.errors))[:_LISTED_ERRORS]:
                log.warning("%d failed: %s", run.errors.count(error), error)

        profiling = plan.profile and await _tell_profiler(http, target, "start")
        try:
            report(run := await _measure(http, target, samples, plan))
        except Interrupted as interruption:
            log.warning("Interrupted after %d requests were sent", len(interruption.run.outcomes))
            if interruption.run.outcomes:
                report(interruption.run)
            raise
        finally:
            if profiling:
                await _tell_profiler(http, target, "stop")
    return run


async def _when_ready(http: aiohttp.ClientSession, plan: Plan, sample: Sample) -> tuple[str, Target]:
    """The model's path, and the target with its served name."""
    deadline = time.monotonic() + plan.ready_seconds
    if plan.ready_seconds:
        log.info("Waiting up to %g s for %s to answer", plan.ready_seconds, plan.target.base_url)
    complaint = "it did not answer"
    while True:
        try:
            async with asyncio.timeout(deadline - time.monotonic() if plan.ready_seconds else None):
                name, model = await _model_names(http, plan)
                target = replace(plan.target, fields={"model": plan.served_name or name} | plan.target.fields)
                if not (
                    plan.ready_seconds and (complaint := (await send(http, target, sample, "ready")).error)
                ):
                    return model, target
            # Waiting does not mend a wrong key, model or field.
            if complaint.startswith("HTTP 4") and not complaint.startswith(("HTTP 408", "HTTP 429")):
                raise StapesError(f"{target.base_url} refuses the first request: {complaint}")
        except TimeoutError:
            pass
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            complaint = f"its models cannot be listed, so give --model ({error})"
        if time.monotonic() + _RETRY_SECONDS >= deadline:
            raise StapesError(f"{plan.target.base_url} is not ready: {complaint}")
        await asyncio.sleep(_RETRY_SECONDS)


async def _model_names(http: aiohttp.ClientSession, plan: Plan) -> tuple[str, str]:
    """What the server calls the model, and its path."""
    if not plan.model:
        card = (await _model_cards(http, plan.target))[0]
        return card["id"], card.get("root") or card["id"]
    full = hub_name(plan.model)
    # Other servers know a short name such as `tiny` only if they were told to serve the model under it.
    if full != plan.model and not plan.served_name:
        with suppress(aiohttp.ClientResponseError, ValueError, LookupError, TypeError):
            if any(card["id"] == plan.model for card in await _model_cards(http, plan.target)):
                return plan.model, plan.model
    return full, plan.model


async def _model_cards(http: aiohttp.ClientSession, target: Target) -> Any:
    async with http.get(f"{target.base_url}/v1/models") as reply:
        if reply.status in (401, 403):
            raise StapesError(f"{target.base_url} wants a key, or another one; set OPENAI_API_KEY")
        reply.raise_for_status()
        return (await reply.json())["data"]


async def _measure(http: aiohttp.ClientSession, target: Target, samples: list[Sample], plan: Plan) -> Run:
    console = Console(stderr=True)
    hidden = not (plan.shows_progress and console.is_terminal)
    with Progress(console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("Requests", total=len(samples))
        return await send_all(http, target, samples, plan.pace, plan.id_prefix, lambda _: bar.advance(task))


async def _tell_profiler(http: aiohttp.ClientSession, target: Target, verb: str) -> bool:
    """A profiler's failure must not cost the run."""
    timeout = aiohttp.ClientTimeout(_PROFILER_SECONDS[verb])
    try:
        async with http.post(f"{target.base_url}/{verb}_profile", timeout=timeout) as reply:
            complaint = (
                "" if reply.ok else f"HTTP {reply.status} {(await reply.text(errors='replace'))[:300]}"
            )
    except (aiohttp.ClientError, OSError) as error:
        complaint = str(error) or type(error).__name__
    if complaint:
        log.warning("The profiler did not %s: %s", verb, complaint)
    else:
        log.info("The profiler has %s", "started" if verb == "start" else "stopped")
    return not complaint


def _describe(plan: Plan, model: str, tokenizer: str | None, count: int) -> dict[str, Any]:
    pace = plan.pace
    ramp = zip(("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"), pace.ramp or (), strict=False)
    return {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "endpoint_type": plan.target.backend,
        "backend": plan.target.backend,
        "label": plan.label,
        "model_id": model,
        "tokenizer_id": tokenizer,
        "num_prompts": count,
        # JSON has no infinity.
        "request_rate": "inf" if pace.rate == math.inf else pace.rate,
        "burstiness": "inf" if pace.burstiness == math.inf else pace.burstiness,
        "max_concurrency": pace.concurrency,
        **dict(ramp),
    }
