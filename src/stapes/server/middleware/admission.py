"""Letting in only as many requests as may wait, and only for as long as their bodies keep coming."""

import asyncio
import time

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stapes.config.limits import Budget, RequestLimits, Share
from stapes.errors import UnavailableError
from stapes.server.errors import error_response

# Less is a stall too, or a byte now and then would hold a place in the queue for ever.
_SLOWEST_BYTES_PER_SECOND = 128


def share_of(request: Request) -> Share:
    share: Share = request.scope["stapes.share"]
    return share


class Gate:
    def __init__(self, app: ASGIApp, budget: Budget) -> None:
        self._app = app
        self._budget = budget
        self._inside = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits = self._budget.limits
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if self._inside >= limits.max_num_queued_reqs:
            what = limits.describe("max_num_queued_reqs", "the server has its limit of {} requests already")
            return await error_response(UnavailableError(what))(scope, receive, send)
        self._inside += 1
        try:
            with Share(self._budget) as scope["stapes.share"]:
                await self._app(scope, _PacedBody(receive, limits), send)
        finally:
            self._inside -= 1


class _PacedBody:
    def __init__(self, receive: Receive, limits: RequestLimits) -> None:
        self._receive = receive
        self._limits = limits
        self._complete = False
        self._waited, self._received = 0.0, 0  # since it last made progress

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        patience, start = self._limits.stall_timeout, time.monotonic()
        try:
            async with asyncio.timeout(patience - self._waited):
                message = await self._receive()
        except TimeoutError:
            what = self._limits.describe("stall_timeout", "the upload stalled for {} seconds")
            raise HTTPException(408, what, {"Connection": "close"}) from None
        self._complete = not message.get("more_body")
        self._waited += time.monotonic() - start
        self._received += len(message.get("body", b""))
        if self._received >= patience * _SLOWEST_BYTES_PER_SECOND:
            self._waited, self._received = 0.0, 0
        return message
