"""Answering a request for only as long as its client stays."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stapes.server.errors import error_body


class Exchange(Response):
    """A reply that does its own work, so that a client's leaving can stop it."""

    def __init__(self, answer: Callable[["Connection"], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(Connection(scope, receive, send))


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send

    async def while_open(self, work: Coroutine[Any, Any, None]) -> None:
        """Call this only once the request's body has been read."""
        working, watching = asyncio.create_task(work), asyncio.create_task(self._until_disconnected())
        try:
            await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            watching.cancel()
            await asyncio.wait([working, watching])
        if not working.cancelled():
            working.result()

    async def reply(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def stream(self, events: AsyncGenerator[dict[str, Any]]) -> None:
        """Only `data:` lines, each written whole: vLLM's benchmark loses a reply that has anything else."""
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(events):
                async for event in events:
                    await self._send_data(json.dumps(event))
        except Exception as error:  # The status line has already gone out.
            await self._send_data(json.dumps(error_body(error)))
        await self._send_data("[DONE]")
        await self._send({"type": "http.response.body"})

    async def _send_data(self, data: str) -> None:
        await self._send(
            {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True}
        )

    async def _until_disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
