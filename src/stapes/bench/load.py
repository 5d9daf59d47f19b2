"""Sending many requests, at a rate and with a bound on how many are open."""

import asyncio
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import numpy as np

from stapes.bench.client import Outcome, RequestFailedError, Target, post_request
from stapes.bench.realtime import run_session
from stapes.bench.samples import Sample


class Ramp(NamedTuple):
    """A request rate that changes over the run."""

    strategy: str  # linear or exponential
    start: float  # requests a second
    end: float


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """When requests arrive, and how many may be open at once."""

    rate: float = math.inf
    burstiness: float = 1.0  # the shape of the gaps' gamma distribution: 1 is Poisson, and inf is even
    ramp: Ramp | None = None
    concurrency: int | None = None
    seed: int = 0

    def arrivals(self, count: int) -> list[float]:
        """When each of `count` requests arrives, in seconds from the start of the run."""
        if self.ramp is None and self.rate == math.inf:
            return [0.0] * count
        rates = np.full(count, self.rate)
        if self.ramp is not None:
            spaced = np.linspace if self.ramp.strategy == "linear" else np.geomspace
            rates = spaced(self.ramp.start, self.ramp.end, count)
        gaps = 1 / rates
        if self.burstiness != math.inf:
            gaps = np.random.RandomState(self.seed).gamma(self.burstiness, gaps / self.burstiness)
        # At a steady rate the last always comes at count / rate, so that seeds do not differ in throughput.
        scale = count / self.rate / gaps.sum() if self.ramp is None and gaps.any() else 1
        return list(map(float, gaps.cumsum() * scale))


@dataclass(frozen=True)
class Run:
    """The outcomes of a run's requests, and how long it took."""

    outcomes: list[Outcome]  # in the samples' order
    seconds: float

    @property
    def answered(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def errors(self) -> list[str]:
        return [outcome.error for outcome in self.outcomes if outcome.error]

    @property
    def rtfx(self) -> float:
        return sum(outcome.sample.seconds for outcome in self.answered) / self.seconds

    @property
    def median_latency(self) -> float | None:
        return statistics.median(outcome.latency for outcome in self.answered) if self.answered else None


class Interrupted(asyncio.CancelledError):
    """The run was cancelled. `run` has the requests sent so far; those still open count as failed."""

    def __init__(self, run: Run) -> None:
        self.run = run


async def send(http: aiohttp.ClientSession, target: Target, sample: Sample, request_id: str) -> Outcome:
    """Send one request. A failure is recorded in the outcome, not raised."""
    outcome = Outcome(sample, time.perf_counter())
    try:
        request = run_session if target.backend == "openai-realtime" else post_request
        await request(http, target, outcome, request_id)
    except RequestFailedError as error:
        outcome.error = str(error)
    except aiohttp.WSServerHandshakeError as error:
        outcome.error = f"HTTP {error.status} in place of a WebSocket"
    except (aiohttp.ClientError, OSError) as error:
        outcome.error = f"{type(error).__name__}: {error}"
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        outcome.error = f"the reply is not in OpenAI's form: {error!r}"
    if outcome.error:
        outcome.text, outcome.events, outcome.error = "", [], target.without_key(outcome.error)
    return outcome


async def send_all(
    http: aiohttp.ClientSession,
    target: Target,
    samples: Sequence[Sample],
    options: LoadOptions,
    id_prefix: str = "bench-",
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> Run:
    """Send every sample at its arrival time, or as soon after as a client is free."""
    clients = asyncio.Semaphore(options.concurrency or max(len(samples), 1))
    outcomes: dict[int, Outcome] = {}

    async def send_when_free(index: int) -> None:
        arrived = time.perf_counter()
        async with clients:
            now = time.perf_counter()
            outcomes[index] = Outcome(samples[index], now, now - arrived, error="interrupted")
            outcomes[index] = await send(http, target, samples[index], f"{id_prefix}{index}")
        outcomes[index].queued = now - arrived
        on_outcome(outcomes[index])

    def current_run() -> Run:
        return Run([outcomes[index] for index in sorted(outcomes)], time.perf_counter() - start)

    arrivals, start = options.arrivals(len(samples)), time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for index, arrival in enumerate(arrivals):
                if (wait := start + arrival - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                group.create_task(send_when_free(index))
    except asyncio.CancelledError:
        raise Interrupted(current_run()) from None
    return current_run()
