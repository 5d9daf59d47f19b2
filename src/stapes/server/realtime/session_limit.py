"""The live sessions that are open, and the limit on new ones."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stapes.config.limits import RequestLimits
from stapes.errors import UnavailableError
from stapes.speech.live.session import LiveSession

# From a voice command to a meeting of four hours.
_DURATION_BUCKETS_SECONDS = (1, 5, 30, 60, 300, 1800, 3600, 14400)


class SessionLimit:
    """Admits live sessions, and keeps their metrics under vLLM's names."""

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._sessions: set[LiveSession] = set()
        self.closing = asyncio.Event()  # set at a shutdown: each session delivers its text and ends
        self._active = Gauge("vllm:websocket_connections_active", "Open live sessions", registry=None)
        self._active.set_function(lambda: len(self._sessions))
        self._total = Counter("vllm:websocket_connections", "Live sessions begun", registry=None)
        self._seconds = Histogram(
            "vllm:websocket_connection_duration_seconds",
            "Of live sessions",
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=None,
        )

    @property
    def is_empty(self) -> bool:
        return not self._sessions

    def register_metrics(self, registry: CollectorRegistry) -> None:
        for metric in (self._active, self._total, self._seconds):
            registry.register(metric)

    @contextmanager
    def admit(self, session: LiveSession) -> Iterator[None]:
        """Counts a session while it lasts. Refuses it if the server is closing, full or falling behind."""
        limits = self._limits
        latencies = [seconds for each in self._sessions if (seconds := each.pass_seconds)]
        if self.closing.is_set():
            raise UnavailableError("the server is shutting down")
        if len(self._sessions) >= limits.max_live_sessions:
            raise UnavailableError(
                limits.describe("max_live_sessions", "the server has its limit of {} live sessions")
            )
        if latencies and statistics.median(latencies) > limits.max_live_lag:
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
