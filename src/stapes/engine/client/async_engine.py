"""The engine's asynchronous interface. It routes requests to replicas, and replays them after a death."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stapes.config.engine import EngineSettings
from stapes.engine import worker
from stapes.engine.client.crash_tracker import MAX_DEATHS, CrashRecord, CrashTracker
from stapes.engine.client.supervisor import Supervisor
from stapes.engine.messages import (
    Abort,
    EngineInfo,
    EngineOutput,
    Failure,
    ModelRequest,
    ProfileRequest,
    Report,
    Request,
    Rows,
    ShareCores,
    SpeakerRequest,
    TensorRequest,
)
from stapes.engine.metrics.stats import Stats
from stapes.engine.process import Host, ProcessHost, ThreadHost
from stapes.errors import EngineError, InvalidRequestError, StapesError
from stapes.utils.priority import SHORT
from stapes.utils.tasks import cancel_and_wait

# What a request costs besides its audio, in bytes of audio: about a second's.
_BASE_LOAD = 64000


@dataclass(eq=False)
class _Pending:
    """An unfinished request, with all that is needed to send it again."""

    request: Request
    crash_record: CrashRecord | None
    load: int  # its share of its replica's queue, in bytes of audio
    replica: Supervisor | None = None  # the one that has it, or that it waits for
    is_sent: bool = False
    received: list[int] = field(default_factory=list)  # tokens
    reports: asyncio.Queue[EngineOutput | Rows | StapesError] = field(default_factory=asyncio.Queue)

    def message(self) -> Request:
        """The request as it is to be sent now, after the tokens that have been received."""
        if not isinstance(self.request, ModelRequest):
            return self.request
        return replace(self.request.after(self.received), isolated=self.crash_record is not None)


class AsyncEngine:
    """One or more replicas of the engine. They start loading when this is made; `start` waits for them.

    Each request goes to the replica with the least audio queued. If that dies, the request is sent again
    with the tokens received so far forced, so that its caller notices only a pause.
    """

    info: EngineInfo

    def __init__(
        self,
        settings: EngineSettings,
        step_timeout: float | None,
        launch: Callable[[EngineSettings], Host] | None = None,
    ) -> None:
        """Without a `step_timeout` the engine runs on a thread, where it cannot be killed.

        With one, each replica is a process, and 0 chooses the timeout from its speed. `launch` starts
        engines in any other way.
        """
        if step_timeout is None:
            launch, step_timeout = launch or partial(ThreadHost, worker.serve), math.inf
        launch = launch or ProcessHost
        self.has_priorities = settings.scheduling_policy == "priority"
        self.on_busy_change: Callable[[], None] = lambda: None
        self._busy_engines = 1
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        # Requests that were aborted in the middle of a pass. That pass may still hang or crash.
        self._abandoned: dict[int, _Pending] = {}
        # One for all replicas, so that a request which was singled out cannot go on to crash the others.
        self._crash_tracker = CrashTracker()
        self.replicas = [
            Supervisor(partial(launch, replace(settings, replica=index)), step_timeout, self)
            for index in range(settings.data_parallel_size)
        ]
        self._loads = dict.fromkeys(self.replicas, 0)

    async def start(self) -> None:
        starts = [asyncio.create_task(replica.start()) for replica in self.replicas]
        try:
            await asyncio.gather(*starts)
        finally:
            await cancel_and_wait(starts)
        self.info = min((replica.info for replica in self.replicas), key=lambda info: info.max_model_len)

    async def close(self, error: EngineError | None = None) -> None:
        """Hang up, and fail what is unfinished."""
        error = error or EngineError("the engine was shut down")
        await asyncio.gather(*(replica.close(error) for replica in self.replicas))
        for request_id in list(self._pending):
            self._fail(request_id, copy(error))

    def wait(self) -> None:
        """Block until the engines have ended."""
        for replica in self.replicas:
            replica.host.connection.close()
        for replica in self.replicas:
            replica.host.wait()

    @property
    def healthy(self) -> bool:
        return any(replica.healthy for replica in self.replicas)

    def check_running(self) -> None:
        """Raise unless a request could be served, if only after a restart that is under way."""
        if error := self._best_replica().error:
            raise copy(error)

    def check_priority(self, asked: int) -> None:
        if asked and not self.has_priorities:
            raise InvalidRequestError("priority must be 0 with --scheduling-policy fcfs", "priority")

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def share_cores(self, engines: int) -> None:
        """Say how many of the server's engines are busy, this one included."""
        if engines != self._busy_engines:
            self._busy_engines = engines
            self._send_share()

    def _send_share(self) -> None:
        for replica in self.replicas:
            if replica.healthy:
                replica.send(ShareCores(self._busy_engines))

    def stats(self) -> Stats:
        return Stats.total([replica.stats() for replica in self.replicas])

    async def generate(self, request: ModelRequest) -> AsyncGenerator[EngineOutput]:
        """The served model's outputs, as they come. Closing the generator early aborts the request."""
        load = _BASE_LOAD + sum(len(clip.pcm) for clip in request.clips)
        async with aclosing(self._submit(replace(request, sent_at=time.monotonic()), load)) as outputs:
            async for output in outputs:
                assert isinstance(output, EngineOutput)
                yield output

    async def run_speaker_model(self, request: SpeakerRequest) -> NDArray[np.float32]:
        """A row for each of the request's clips."""
        return _as_matrix(await self._call(request))

    async def load_tensor(self, saved: bytes, max_values: float) -> NDArray[np.float32]:
        """The rows of a tensor that `torch.save` wrote. One with more than `max_values` is refused."""
        return _as_matrix(await self._call(TensorRequest(saved, max_values)))

    async def start_profile(self, request: ProfileRequest) -> None:
        """Start the profiler on every replica."""
        await asyncio.gather(*(self._call(request, replica) for replica in self.replicas))

    async def stop_profile(self) -> None:
        """Stop the profiler on every replica, and wait until the traces are written."""
        await asyncio.gather(*(self._call(ProfileRequest(start=False), replica) for replica in self.replicas))

    async def _call(self, request: Request, replica: Supervisor | None = None) -> Rows:
        """Submit a request that has a single answer."""
        [report] = [report async for report in self._submit(request, _BASE_LOAD, replica)]
        assert isinstance(report, Rows)
        return report

    async def _submit(
        self, request: Request, load: int, replica: Supervisor | None = None
    ) -> AsyncGenerator[EngineOutput | Rows]:
        """Yield a request's reports, whichever engines they come from, and raise its failure."""
        self.check_running()
        record = self._crash_tracker.lookup(request)
        if record and record.refused:
            raise InvalidRequestError("this request is refused, as it crashed the engine a short while ago")
        if not self.has_priorities and isinstance(request, ModelRequest | SpeakerRequest):
            request = replace(request, priority=SHORT)
        request_id = next(self._ids)
        pending = self._pending[request_id] = _Pending(replace(request, id=request_id), record, load)
        try:
            if len(self._pending) == 1:
                self.on_busy_change()
            self._assign(pending, replica)
            self._dispatch(pending)
            while True:
                report = await pending.reports.get()
                if isinstance(report, StapesError):
                    raise report
                yield report
                if _is_last(report):
                    return
        finally:
            self._abort(request_id)

    # Routing

    def _best_replica(self) -> Supervisor:
        """The least loaded of the healthy replicas, or else of those that are being restarted."""
        return min(self.replicas, key=lambda r: (not r.healthy, r.error is not None, self._loads[r]))

    def _assign(self, pending: _Pending, replica: Supervisor | None) -> None:
        """Move a request, with its load, to `replica` or to none."""
        if pending.replica:
            self._loads[pending.replica] -= pending.load
        pending.replica = replica
        if replica:
            self._loads[replica] += pending.load

    def _dispatch(self, pending: _Pending) -> None:
        """Send a request, leave it to wait for a restart, or fail it if no replica is left to wait for."""
        replica = pending.replica
        may_move = not isinstance(pending.request, ProfileRequest)  # Each replica gets its own.
        if replica is None or (replica.error and may_move):
            replica = self._best_replica()
            self._assign(pending, replica if replica.healthy else None)
        if replica.healthy:
            replica.send(pending.message())
            pending.is_sent = True
        elif replica.error:
            self._fail(pending.request.id, copy(replica.error))

    def _remove(self, request_id: int) -> _Pending | None:
        if pending := self._pending.pop(request_id, None):
            self._assign(pending, None)
            if not self._pending:
                self.on_busy_change()
        return pending

    def _fail(self, request_id: int, error: StapesError) -> None:
        if pending := self._remove(request_id):
            pending.reports.put_nowait(error)

    def _abort(self, request_id: int) -> None:
        if (pending := self._pending.get(request_id)) is None:
            return
        if pending.replica and pending.is_sent:
            pending.replica.send(Abort(request_id))
            running = {each for replica in self.replicas for each in replica.host.shared_state.running}
            abandoned = self._abandoned | {request_id: pending}
            self._abandoned = {each: abandoned[each] for each in running & abandoned.keys()}
        self._remove(request_id)

    # The supervisors' `Listener`

    def has_work_for(self, replica: Supervisor) -> bool:
        return self._loads[replica] > 0

    def on_report(self, report: Report) -> None:
        if isinstance(report, Failure):
            self._fail(report.id, _as_error(report))
        elif pending := self._pending.get(report.id):
            pending.reports.put_nowait(report)
            if isinstance(report, EngineOutput):
                pending.received += report.tokens
            if _is_last(report):
                self._remove(report.id)
                if pending.crash_record:
                    self._crash_tracker.forget(pending.crash_record)

    def on_death(self, replica: Supervisor, running: tuple[int, ...], cause: str) -> None:
        """Count the death against the running requests, and mark all of the replica's for a replay."""
        for request_id in running:
            if pending := self._pending.get(request_id) or self._abandoned.pop(request_id, None):
                pending.crash_record = self._crash_tracker.record_death(
                    pending.request, pending.crash_record, len(pending.received), alone=len(running) == 1
                )
                if pending.crash_record.refused:
                    replica.count_error()
                    reason = f"this request is refused, as the engine died on it {MAX_DEATHS} times: {cause}"
                    self._fail(request_id, InvalidRequestError(reason))
        for pending in self._pending.values():
            if pending.replica is replica:
                pending.is_sent = False
                # A suspect waits for this replica's restart, as it might bring down a healthy one too.
                if pending.crash_record is None and not isinstance(pending.request, ProfileRequest):
                    self._assign(pending, None)

    async def on_status_change(self) -> None:
        """Replay the requests that no engine has, oldest first."""
        if self._busy_engines > 1:
            self._send_share()
        for request_id in list(self._pending):
            if (pending := self._pending.get(request_id)) and not pending.is_sent:
                self._dispatch(pending)
                if pending.is_sent:
                    await asyncio.sleep(0)  # There may be hundreds of megabytes to send.


def _is_last(report: EngineOutput | Rows) -> bool:
    return isinstance(report, Rows) or report.finish_reason is not None


def _as_error(failure: Failure) -> StapesError:
    if failure.invalid:
        return InvalidRequestError(failure.reason, failure.param)
    return EngineError(failure.reason)


def _as_matrix(rows: Rows) -> NDArray[np.float32]:
    return np.frombuffer(rows.data, np.float32).reshape(-1, rows.width)
