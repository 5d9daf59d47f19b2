"""Sending a reply, whole or as a stream of events, and stopping its work when the client disconnects."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from stapes.server.errors import error_body


def json_response(body: Mapping[str, object]) -> Response:
    """Encodes a reply as it is. FastAPI would first validate and copy every value of it."""
    return Response(msgspec.json.encode(body), media_type="application/json")


class DeferredResponse(Response):
    """A response that does the request's work when it is sent, so that it can watch for a disconnect."""

    def __init__(self, respond: Callable[["Responder"], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(Responder(scope, receive, send))


class Responder:
    """The client's end of one request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send

    async def run_until_disconnect(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work`, and cancels it if the client leaves. The request's body must have been read."""
        working, watching = asyncio.create_task(work), asyncio.create_task(self._wait_for_disconnect())
        try:
            await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            watching.cancel()
            await asyncio.wait([working, watching])
        if not working.cancelled():
            working.result()

    async def send(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def stream(self, events: AsyncGenerator[Mapping[str, object]]) -> None:
        """Sends server-sent events, and then `[DONE]`.

        There are only `data:` lines, each written whole: vLLM's benchmark loses a reply with anything else.
        """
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

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
