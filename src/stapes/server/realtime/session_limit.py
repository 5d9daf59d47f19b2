"""Who may begin a live session, and the sessions that are open."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stapes.config.limits import RequestLimits
from stapes.errors import UnavailableError
from stapes.speech.live.session import LiveSession

_LABELLED_SECONDS = (1, 5, 30, 60, 300, 1800, 3600, 14400)


class SessionLimit:
    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._sessions: set[LiveSession] = set()
        self.closing = asyncio.Event()  # has each session deliver the text of its audio, and end
        self._active = Gauge("vllm:websocket_connections_active", "Open live sessions", registry=None)
        self._active.set_function(lambda: len(self._sessions))
        self._total = Counter("vllm:websocket_connections", "Live sessions begun", registry=None)
        self._seconds = Histogram(
            "vllm:websocket_connection_duration_seconds",
            "Of live sessions",
            buckets=_LABELLED_SECONDS,
            registry=None,
        )

    @property
    def is_empty(self) -> bool:
        return not self._sessions

    def report_to(self, registry: CollectorRegistry) -> None:
        for metric in (self._active, self._total, self._seconds):
            registry.register(metric)

    @contextmanager
    def admit(self, session: LiveSession) -> Iterator[None]:
        limits = self._limits
        readings = [seconds for each in self._sessions if (seconds := each.reading_seconds)]
        if self.closing.is_set():
            raise UnavailableError("the server is shutting down")
        if len(self._sessions) >= limits.max_live_sessions:
            raise UnavailableError(
                limits.describe("max_live_sessions", "the server has its limit of {} live sessions")
            )
        if readings and statistics.median(readings) > limits.max_live_lag:
            raise UnavailableError(
                limits.describe("max_live_lag", "live sessions already wait over {} seconds for text")
            )
        self._sessions.add(session)
        self._total.inc()
        start = time.monotonic()
        try:
            yield
        finally:
            self._sessions.remove(session)
            self._seconds.observe(time.monotonic() - start)
