"""One or more engines behind one face."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial

from stapes.config.engine import EngineSettings
from stapes.engine.client.crash_tracker import CrashTracker
from stapes.engine.client.process import ProcessHost, ThreadHost
from stapes.engine.client.supervisor import Supervisor
from stapes.engine.messages import EngineInfo, EngineOutput, Errand, GenerateRequest, ProfileRequest, Rows
from stapes.engine.metrics.stats import Stats
from stapes.errors import EngineError, UnavailableError
from stapes.models.prompt import Audio

# What a request costs besides its audio, as bytes of audio: about a second's.
_BASE_LOAD = 64000


class AsyncEngine:
    """Each request goes to the engine with the least audio queued. They start loading when this is made."""

    info: EngineInfo

    def __init__(self, settings: EngineSettings, step_timeout: float | None) -> None:
        """Without a `step_timeout` the one engine runs on a thread, where it cannot be killed."""
        host = ThreadHost if step_timeout is None else ProcessHost
        blame = (
            CrashTracker()
        )  # Shared, so that a request which was singled out cannot go on to crash the others.
        self.clients = [
            Supervisor(
                partial(host, replace(settings, replica=index)),
                math.inf if step_timeout is None else step_timeout,
                blame,
            )
            for index in range(settings.data_parallel_size)
        ]
        self._loads = dict.fromkeys(self.clients, 0)

    async def start(self) -> None:
        starts = [asyncio.create_task(client.start()) for client in self.clients]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
        self.info = min((client.info for client in self.clients), key=lambda info: info.max_model_len)

    async def close(self, error: EngineError | None = None) -> None:
        """Fail what is unfinished and hang up."""
        await asyncio.gather(*(client.close(error) for client in self.clients))

    def wait(self) -> None:
        """Block until the engines have ended."""
        for client in self.clients:
            client.host.connection.close()
        for client in self.clients:
            client.host.wait()

    @property
    def healthy(self) -> bool:
        return any(client.healthy for client in self.clients)

    def check_running(self) -> None:
        self._best().check_running()

    def stats(self) -> Stats:
        return Stats.total([client.stats() for client in self.clients])

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[EngineOutput]:
        """Closing the generator early cancels the request."""
        load = _BASE_LOAD + sum(len(part.pcm) for part in request.prompt if isinstance(part, Audio))
        received: list[int] = []
        while True:
            with self._loaded(load) as client:
                try:
                    async with aclosing(client.generate(request.after(received))) as reports:
                        async for progress in reports:
                            received += progress.tokens
                            yield progress
                    return
                except UnavailableError:  # Its engine cannot be restarted, but another may go on with it.
                    if not self._best().is_running:
                        raise

    async def run_errand(self, errand: Errand) -> Rows:
        if isinstance(errand, ProfileRequest):
            return (await asyncio.gather(*(client.run_errand(errand) for client in self.clients)))[0]
        with self._loaded(_BASE_LOAD) as client:
            return await client.run_errand(errand)

    def _best(self) -> Supervisor:
        return min(self.clients, key=lambda each: (not each.healthy, not each.is_running, self._loads[each]))

    @contextmanager
    def _loaded(self, load: int) -> Iterator[Supervisor]:
        client = self._best()
        self._loads[client] += load
        try:
            yield client
        finally:
            self._loads[client] -= load
