"""An id for each request: in its reply's header and body, and in the log."""

import logging
import re
import time
import uuid
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

request_id: ContextVar[str] = ContextVar("request_id", default="")

# A caller's id goes into headers and the log, so anything else in it is replaced.
_UNSAFE, _LONGEST = re.compile(r"[^A-Za-z0-9._:/+=-]"), 128
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_CLIENT_LEFT = 499  # as proxies log it


class Identify:
    """It also counts requests, under the names that vLLM's dashboards read."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, logs_each: bool) -> None:
        self._app = app
        self._logs_each = logs_each
        self._count = Counter("http_requests", "Requests", ["method", "status", "handler"], registry=registry)
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From a request's head to its reply's end",
            ["method", "handler"],
            buckets=_SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = _UNSAFE.sub("_", Headers(scope=scope).get("x-request-id", "")[:_LONGEST]) or uuid.uuid4().hex
        request_id.set(own)
        status, start = _CLIENT_LEFT, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = own
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            if scope["type"] == "http":
                self._note(scope, status, time.monotonic() - start)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern and not the path, which a caller can fill with anything.
        handler = getattr(scope.get("route"), "path", "none")
        if handler in ("/health", "/metrics"):
            return
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._count.labels(method, f"{status // 100}xx", handler).inc()
        self._seconds.labels(method, handler).observe(seconds)
        if self._logs_each:
            log.info("Request %s: %s %s %d in %.2f s", request_id.get(), method, handler, status, seconds)
