"""Bounds on how many requests wait or run, and on how slowly their bodies may arrive."""

import asyncio
import re
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stapes.config.limits import Budget, RequestLimits, Share
from stapes.errors import UnavailableError
from stapes.server.errors import error_response
from stapes.server.request_context import SHARE_KEY

# A slower upload counts as stalled, or a byte now and then would hold a place in the queue for ever.
_MIN_BYTES_PER_SECOND = 128
# The one GET that is as much work as a POST: it decodes a whole recording.
_DECODING_PATH = re.compile(r"/v1/audio/jobs/[^/]+/audio$")


class AdmissionMiddleware:
    """Refuses work when the queue is full, and otherwise gives it a share of the memory budget."""

    def __init__(self, app: ASGIApp, budget: Budget) -> None:
        self._app = app
        self._budget = budget
        self._num_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits = self._budget.limits
        if scope.get("method") != "POST" and not _DECODING_PATH.search(scope.get("path", "")):
            return await self._app(scope, receive, send)
        if self._num_requests >= limits.max_num_queued_reqs:
            reason = limits.describe("max_num_queued_reqs", "the server has its limit of {} requests already")
            return await error_response(UnavailableError(reason))(scope, receive, send)
        self._num_requests += 1
        try:
            with Share(self._budget) as scope[SHARE_KEY]:
                await self._app(scope, _PacedBody(receive, limits), send)
        finally:
            self._num_requests -= 1


class _PacedBody:
    """An ASGI `receive` that answers 408 when the body stalls."""

    def __init__(self, receive: Receive, limits: RequestLimits) -> None:
        self._receive = receive
        self._limits = limits
        self._complete = False
        self._waited_seconds, self._received_bytes = 0.0, 0  # since it last made progress

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        timeout, start = self._limits.stall_timeout, time.monotonic()
        try:
            async with asyncio.timeout(timeout - self._waited_seconds):
                message = await self._receive()
        except TimeoutError:
            reason = self._limits.describe("stall_timeout", "the upload stalled for {} seconds")
            raise HTTPException(408, reason, {"Connection": "close"}) from None
        self._complete = not message.get("more_body")
        self._waited_seconds += time.monotonic() - start
        self._received_bytes += len(message.get("body", b""))
        if self._received_bytes >= timeout * _MIN_BYTES_PER_SECOND:
            self._waited_seconds, self._received_bytes = 0.0, 0
        return message
