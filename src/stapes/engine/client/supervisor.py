"""Keeping one replica of the engine alive: an engine that dies or hangs is replaced by a new one."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from typing import Protocol

from stapes.engine.client.transport import Transport
from stapes.engine.messages import Abort, EngineInfo, Report, Request, ShareCores
from stapes.engine.metrics.stats import Stats
from stapes.engine.process import Host
from stapes.errors import EngineError, UnavailableError

log = logging.getLogger(__name__)

# A replica counts as unavailable after this many failed starts in a row, or after this many engines that
# died before they answered or ran anything. Requests then stop waiting for it, while the attempts go on.
_MAX_FAILED_STARTS = 3
_MAX_IDLE_DEATHS = 5
# The pause between further attempts grows by a second each time, up to this.
_MAX_BACKOFF_SECONDS = 30
# The automatic step timeout, as a multiple of the warm-up's time. The largest step is some 30 times its work.
_STEP_TIMEOUT_FACTOR = 100
_MIN_STEP_TIMEOUT_SECONDS = 30
# A restart may take this many times as long as the first start, plus a step timeout.
_LOAD_TIMEOUT_FACTOR = 10


class Listener(Protocol):
    """Whoever holds the requests. A supervisor keeps none itself."""

    def has_work_for(self, replica: "Supervisor") -> bool: ...

    def on_report(self, report: Report) -> None: ...

    def on_death(self, replica: "Supervisor", running: tuple[int, ...], cause: str) -> None:
        """The engine has lost all that it was sent. `running` are the requests of its last pass."""

    async def on_status_change(self) -> None:
        """A replica has become healthy, unhealthy or unavailable."""


class Supervisor:
    """The engine starts loading as soon as this is made; `start` waits for it."""

    info: EngineInfo

    def __init__(self, launch: Callable[[], Host], step_timeout: float, listener: Listener) -> None:
        """A `step_timeout` of 0 is chosen from the engine's speed."""
        self._launch = launch
        self._step_timeout = step_timeout
        self._listener = listener
        self._launched_at = time.monotonic()
        self._transport = Transport(launch())
        self._task: asyncio.Task[None] | None = None
        self._live_stats = Stats()  # of the running engine, from the end of its warm-up
        self._past_stats = Stats()  # of the engines that have died
        self.deaths = 0
        self.healthy = False  # whether an engine is there to take requests now
        # Why requests should not wait for this replica. It is None during an ordinary restart.
        self.error: EngineError | None = EngineError("the engine has not been started")

    @property
    def host(self) -> Host:
        return self._transport.host

    def stats(self) -> Stats:
        """The counts of all of this replica's engines so far, and the gauges of the present one."""
        return self._live_stats.plus(self._past_stats)

    def count_error(self) -> None:
        """Count a failed request that no engine lived to report."""
        self._past_stats["error"] += 1

    async def start(self) -> None:
        await self._open()
        self._step_timeout = self._step_timeout or max(
            _MIN_STEP_TIMEOUT_SECONDS, _STEP_TIMEOUT_FACTOR * self.info.warm_up_seconds
        )
        load_timeout = self._step_timeout + _LOAD_TIMEOUT_FACTOR * (time.monotonic() - self._launched_at)
        self._task = asyncio.create_task(self._supervise(load_timeout))

    async def close(self, error: EngineError) -> None:
        """Stop supervising and hang up. `host.wait()` then waits for the engine to end."""
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self.healthy, self.error = False, error
        self._transport.close()

    def send(self, message: Request | Abort | ShareCores) -> None:
        self._transport.send(message)

    async def _open(self) -> None:
        self.info = await self._transport.open()
        self._live_stats = self.host.shared_state.stats
        self.healthy, self.error = True, None

    async def _supervise(self, load_timeout: float) -> None:
        """Pass on an engine's reports until it dies, then start another, for ever."""
        idle_deaths = 0
        while True:
            answered = await self._listen()
            self.healthy = False
            cause = await self._transport.cause_of_death()
            log.error("The engine died (%s); starting another", cause)
            self.deaths += 1
            self._past_stats, self._live_stats = self.stats(), Stats()
            running = self.host.shared_state.running
            self._listener.on_death(self, running, cause)
            idle_deaths = 0 if answered or running else idle_deaths + 1
            if idle_deaths >= _MAX_IDLE_DEATHS:
                self.error = UnavailableError(f"the engine keeps dying: {cause}")
            await self._listener.on_status_change()
            await self._restart(load_timeout)
            await self._listener.on_status_change()

    async def _listen(self) -> bool:
        """Pass on reports until the engine has gone, and say whether there were any."""
        answered = False
        watchdog = asyncio.create_task(
            self._transport.kill_if_hung(lambda: self._listener.has_work_for(self), self._step_timeout)
        )
        try:
            while reports := await self._transport.receive():
                answered = True
                for report in reports:
                    assert isinstance(report, Report)
                    self._listener.on_report(report)
        except Exception:  # If this task ended, every request would wait for ever.
            log.exception("The engine's reports cannot be read")
        finally:
            watchdog.cancel()
        return answered

    async def _restart(self, load_timeout: float) -> None:
        """Launch engines until one has loaded."""
        for attempt in itertools.count(1):
            try:
                self._transport = Transport(self._launch())
                async with asyncio.timeout(load_timeout):
                    return await self._open()
            except Exception as error:
                reason = "it hung while loading" if isinstance(error, TimeoutError) else str(error)
            log.error("The engine could not be restarted: %s", reason)
            await self._transport.cause_of_death()
            if attempt >= _MAX_FAILED_STARTS:
                self.error = UnavailableError(f"the engine died and cannot be restarted yet: {reason}")
                await self._listener.on_status_change()
                await asyncio.sleep(min(attempt - _MAX_FAILED_STARTS + 1, _MAX_BACKOFF_SECONDS))
