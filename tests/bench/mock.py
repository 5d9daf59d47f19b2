"""A server with known delays, on a clock that moves only while everything waits. So times are exact."""

import asyncio
import json
import selectors
import socket

from aiohttp import web


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        ready = super().select(0 if timeout == 0 else 0.02)
        if not ready and timeout:
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(selector := _Skipping())
        self.time = lambda: selector.now


def frame(text, **more):
    return {"choices": [{"delta": {"content": text}, **more}]}


USAGE = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 5}}
# Pairs of a delay and what follows it.
USUAL = [(0.2, frame("red")), (0.1, frame(" fox")), (0.3, frame(" ran")), (0.05, USAGE), (0, "[DONE]")]


class Mock:
    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.scripts = []  # for the next requests; then the usual one
        self.listed = "served"  # the model's name
        self.seen = []  # (time, path, headers, fields)
        self.on_profile = lambda request: web.Response()

    async def serve_during(self, work):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        await (runner := web.AppRunner(app)).setup()
        await web.SockSite(runner, self.listener.dup()).start()
        try:
            return await work
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        fields = await (request.json() if "chat" in request.path else self._form(request))
        self.seen.append((asyncio.get_running_loop().time(), request.path, request.headers, fields))
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": self.listed, "root": "some/model"}]})
        if request.path.endswith("_profile"):
            return self.on_profile(request)
        script = self.scripts.pop(0) if self.scripts else USUAL
        if isinstance(script, web.Response):
            return script
        await (reply := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
        for delay, data in script:
            await asyncio.sleep(delay)
            text = data if isinstance(data, str | bytes) else json.dumps(data)
            await reply.write(text if isinstance(text, bytes) else f"data: {text}\n\n".encode())
        return reply

    async def _form(self, request):
        """Without `request.post`, whose threads would let the clock run on."""
        if "multipart" not in request.content_type:
            return {}
        return {part.name: bytes(await part.read()) async for part in await request.multipart()}
