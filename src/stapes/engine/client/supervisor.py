"""The asynchronous face of an engine. It replaces one that dies or hangs, and replays what was unfinished."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field, replace

from stapes.engine.client.crash_tracker import MOST_DEATHS, CrashTracker, Suspicion
from stapes.engine.client.process import Host
from stapes.engine.client.transport import Transport
from stapes.engine.messages import (
    Abort,
    EngineInfo,
    EngineOutput,
    Errand,
    Failure,
    GenerateRequest,
    Report,
    Rows,
)
from stapes.engine.metrics.stats import Stats
from stapes.errors import EngineError, InvalidRequestError, StapesError, UnavailableError

log = logging.getLogger(__name__)

# Requests wait through this many failed starts in a row, and through this many engines that died before they
# answered or ran anything. Then they are let go, while the attempts go on.
_MOST_FAILED_STARTS, _MOST_IDLE_DEATHS = 3, 5
_LONGEST_PAUSE_SECONDS = 30
# The largest step is some 30 times the work of the first inference.
_STEP_TIMEOUT_FACTOR, _SHORTEST_STEP_TIMEOUT = 100, 30
_LOAD_TIMEOUT_FACTOR = 10


@dataclass
class _Pending:
    request: GenerateRequest | Errand
    suspicion: Suspicion | None
    reports: asyncio.Queue[EngineOutput | Rows | StapesError] = field(default_factory=asyncio.Queue)
    received: list[int] = field(default_factory=list)

    def message(self) -> GenerateRequest | Errand:
        if not isinstance(self.request, GenerateRequest):
            return self.request
        return replace(self.request.after(self.received), apart=self.suspicion is not None)


class Supervisor:
    """The engine starts loading as soon as this is made; `start` waits for it.

    A `step_timeout` of 0 is chosen from the engine's speed.
    """

    info: EngineInfo

    def __init__(
        self, launch: Callable[[], Host], step_timeout: float = math.inf, blame: CrashTracker | None = None
    ) -> None:
        self._launch = launch
        self._step_timeout = step_timeout
        self._launched = time.monotonic()
        self._link = Transport(launch())
        self._supervisor: asyncio.Task[None] | None = None
        self._pending: dict[int, _Pending] = {}
        self._abandoned: dict[int, _Pending] = {}  # cancelled in the midst of a pass, which may have hung
        self._blame = blame or CrashTracker()
        self._ids = itertools.count(1)
        self._stopped: EngineError | None = EngineError("the engine has not been started")
        self._earlier = Stats()  # of the engines that have died
        self.deaths = 0
        self.healthy = False

    def stats(self) -> Stats:
        """Over all engines so far."""
        return self.host.journal.stats.plus(self._earlier)

    @property
    def host(self) -> Host:
        return self._link.host

    async def start(self) -> None:
        await self._open()
        self._step_timeout = self._step_timeout or max(
            _SHORTEST_STEP_TIMEOUT, _STEP_TIMEOUT_FACTOR * self.info.warm_up_seconds
        )
        load_timeout = self._step_timeout + _LOAD_TIMEOUT_FACTOR * (time.monotonic() - self._launched)
        self._supervisor = asyncio.create_task(self._supervise(load_timeout))

    async def close(self, error: EngineError | None = None) -> None:
        """Fail what is unfinished and hang up. `host.wait()` then waits for the engine to end."""
        if self._supervisor is not None:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._stop(error or EngineError("the engine was shut down"))
        self._link.close()

    @property
    def is_running(self) -> bool:
        """An engine that is being replaced counts, as requests can wait for it."""
        return self._stopped is None

    def check_running(self) -> None:
        if self._stopped:
            raise copy(self._stopped)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[EngineOutput]:
        """Closing the generator early cancels the request."""
        async with aclosing(self._reports(replace(request, sent=time.monotonic()))) as reports:
            async for report in reports:
                assert isinstance(report, EngineOutput)
                yield report

    async def run_errand(self, errand: Errand) -> Rows:
        [report] = [report async for report in self._reports(errand)]
        assert isinstance(report, Rows)
        return report

    async def _reports(self, request: GenerateRequest | Errand) -> AsyncGenerator[EngineOutput | Rows]:
        self.check_running()
        if (suspicion := self._blame.recall(request)) and suspicion.refused:
            raise InvalidRequestError("this request is refused, as it crashed the engine a short while ago")
        request_id = next(self._ids)
        pending = self._pending[request_id] = _Pending(replace(request, id=request_id), suspicion)
        try:
            self._send(pending.message())
            while True:
                report = await pending.reports.get()
                if isinstance(report, StapesError):
                    raise report
                yield report
                if isinstance(report, Rows) or report.finish:
                    return
        finally:
            if self._pending.pop(request_id, None):
                known = self._abandoned | {request_id: pending}
                self._abandoned = {id: known[id] for id in self.host.journal.ids if id in known}
                self._send(Abort(request_id))

    def _send(self, message: GenerateRequest | Errand | Abort) -> None:
        # While the engine is being replaced, requests wait among the pending.
        if self.healthy:
            self._link.send(message)

    async def _open(self) -> None:
        self.info = await self._link.open()
        self._stopped, self.healthy = None, True
        for request_id in list(self._pending):
            if pending := self._pending.get(request_id):
                self._send(pending.message())
                await asyncio.sleep(0)  # There may be hundreds of megabytes to send.

    async def _supervise(self, load_timeout: float) -> None:
        idle_deaths = 0
        while True:
            answered = await self._listen()
            self.healthy = False
            cause = await self._link.cause_of_death()
            log.error("The engine died (%s); starting another", cause)
            running = self.host.journal.ids
            self._note_death(running, cause)
            idle_deaths = 0 if answered or running else idle_deaths + 1
            if idle_deaths >= _MOST_IDLE_DEATHS:
                self._stop(UnavailableError(f"the engine keeps dying: {cause}"))
            await self._restart(load_timeout)

    def _note_death(self, running: tuple[int, ...], cause: str) -> None:
        self.deaths += 1
        self._earlier = self.stats()
        self.host.journal.stats.clear()
        for id in running:
            if pending := self._pending.get(id) or self._abandoned.pop(id, None):
                pending.suspicion = self._blame.note_death(
                    pending.request, pending.suspicion, len(pending.received), alone=len(running) == 1
                )
                if pending.suspicion.refused:
                    reason = f"this request is refused, as the engine died on it {MOST_DEATHS} times: {cause}"
                    self._earlier["error"] += 1
                    self._fail(id, InvalidRequestError(reason))

    async def _listen(self) -> bool:
        """Deliver reports until the engine has gone, and say whether there were any."""
        answered = False
        watch = asyncio.create_task(self._link.end_if_hung(lambda: bool(self._pending), self._step_timeout))
        try:
            while reports := await self._link.receive():
                answered = True
                for report in reports:
                    assert isinstance(report, Report)
                    self._deliver(report)
        except Exception:  # Without a supervisor, every request would wait for ever.
            log.exception("The engine's reports cannot be read")
        finally:
            watch.cancel()
        return answered

    async def _restart(self, load_timeout: float) -> None:
        for attempt in itertools.count(1):
            try:
                self._link = Transport(self._launch())
                async with asyncio.timeout(load_timeout):
                    return await self._open()
            except Exception as error:
                reason = "it hung while loading" if isinstance(error, TimeoutError) else str(error)
            log.error("The engine could not be restarted: %s", reason)
            await self._link.cause_of_death()
            if attempt >= _MOST_FAILED_STARTS:
                self._stop(UnavailableError(f"the engine died and cannot be restarted yet: {reason}"))
                await asyncio.sleep(min(attempt - _MOST_FAILED_STARTS + 1, _LONGEST_PAUSE_SECONDS))

    def _deliver(self, report: Report) -> None:
        if isinstance(report, Failure):
            reason = report.reason
            self._fail(
                report.id,
                InvalidRequestError(reason, report.param) if report.invalid else EngineError(reason),
            )
        elif pending := self._pending.get(report.id):
            pending.reports.put_nowait(report)
            if isinstance(report, Rows) or report.finish:
                del self._pending[report.id]
                if pending.suspicion:
                    self._blame.acquit(pending.suspicion)
            else:
                pending.received += report.tokens

    def _fail(self, request_id: int, error: StapesError) -> None:
        if pending := self._pending.pop(request_id, None):
            pending.reports.put_nowait(error)

    def _stop(self, error: EngineError) -> None:
        self._stopped, self.healthy = error, False
        for request_id in list(self._pending):
            self._fail(request_id, copy(error))
