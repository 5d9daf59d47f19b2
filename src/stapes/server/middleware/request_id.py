"""An id for each request: in its reply's header and body, and in the log."""

import logging
import re
import time
import uuid

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stapes.server.request_context import request_id

log = logging.getLogger(__name__)

# A caller's id goes into headers and the log, so other characters are replaced and its length is bounded.
_UNSAFE = re.compile(r"[^A-Za-z0-9._:/+=-]")
_MAX_ID_LENGTH = 128
# Other methods share one label, since a caller can invent any number of them.
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
# From a short clip to a recording of hours.
_DURATION_BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_CLIENT_LEFT = 499  # as proxies log it


class RequestIdMiddleware:
    """Gives each request its id, and counts and times it under the names that vLLM's dashboards read."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, log_requests: bool) -> None:
        self._app = app
        self._log_requests = log_requests
        self._count = Counter("http_requests", "Requests", ["method", "status", "handler"], registry=registry)
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From a request's head to its reply's end",
            ["method", "handler"],
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        callers_id = Headers(scope=scope).get("x-request-id", "")[:_MAX_ID_LENGTH]
        current_id = _UNSAFE.sub("_", callers_id) or uuid.uuid4().hex
        request_id.set(current_id)
        status, start = _CLIENT_LEFT, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = current_id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            if scope["type"] == "http":
                self._record(scope, status, time.monotonic() - start)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern and not the path, which a caller can fill with anything.
        handler = getattr(scope.get("route"), "path", "none")
        if handler in ("/health", "/metrics"):
            return
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._count.labels(method, f"{status // 100}xx", handler).inc()
        self._seconds.labels(method, handler).observe(seconds)
        if self._log_requests:
            log.info("Request %s: %s %s %d in %.2f s", request_id.get(), method, handler, status, seconds)
