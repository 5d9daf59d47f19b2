"""What stapes.server.uvicorn_compat assumes of uvicorn. Run these before raising its upper version bound.

They run a bare application, and so fail for a change in uvicorn alone.
"""

import asyncio
import logging
import signal
import socket
from contextlib import asynccontextmanager, nullcontext

import pytest
import uvicorn
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from stapes.server.uvicorn_compat import DrainingServer, is_worth_logging, limited_protocol

STALL_SECONDS = 0.2
# Only a failing test waits this long.
TIMEOUT_SECONDS = 60


class Application:
    """Answers a request once `release` is set. Echoes on a WebSocket, but refuses one at /refused."""

    def __init__(self):
        self.entered, self.release = asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        self.entered.set()
        if scope["type"] == "http":
            await self.release.wait()
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
            return
        await receive()
        if scope["path"] == "/refused":
            await send({"type": "websocket.http.response.start", "status": 403, "headers": []})
            await send({"type": "websocket.http.response.body", "body": b"refused"})
            return
        await send({"type": "websocket.accept"})
        while text := (await receive()).get("text"):
            await send({"type": "websocket.send", "text": text})


@asynccontextmanager
async def running(
    stall_timeout=2 * TIMEOUT_SECONDS, max_connections=8, drain=lambda: nullcontext(lambda: True)
):
    app = Application()
    protocol = limited_protocol(stall_timeout, max_connections)
    config = uvicorn.Config(app, http=protocol, ws="websockets-sansio", lifespan="off", log_config=None)
    server = DrainingServer(config, drain)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.app, server.port = app, listener.getsockname()[1]
        server.task = asyncio.create_task(server.serve([listener]))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                yield server
        finally:
            app.release.set()
            server.should_exit = server.force_exit = True
            await server.task


@asynccontextmanager
async def connection(server, *, with_request=False):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        if with_request:
            server.app.entered.clear()
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await server.app.entered.wait()
        yield reader
    finally:
        writer.close()


async def echoes(websocket):
    await websocket.send("a")
    return await websocket.recv() == "a"


def test_a_silent_connection_is_closed_but_not_a_slow_request_or_a_websocket():
    async def check():
        async with (
            running(STALL_SECONDS) as server,
            connect(f"ws://127.0.0.1:{server.port}", proxy=None) as websocket,
            connection(server, with_request=True) as busy,
        ):
            for _ in range(2):  # By the second, the other two have been quiet for twice the timeout.
                async with connection(server) as silent:
                    assert await silent.read() == b""
            assert await echoes(websocket)
            server.app.release.set()
            assert b" 204 " in await busy.readline()

    asyncio.run(check())


def test_one_connection_too_many_evicts_an_idle_one():
    async def check():
        async with (
            running(max_connections=2) as server,
            connection(server, with_request=True) as first,
            connection(server) as idle,
            connection(server, with_request=True) as second,
        ):
            assert await idle.read() == b""
            async with connection(server) as newcomer:  # All others are busy.
                assert await newcomer.read() == b""
            server.app.release.set()
            assert b" 204 " in await first.readline()
            assert b" 204 " in await second.readline()

    asyncio.run(check())


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_shutdown_stops_listening_and_keeps_websockets_until_drained_or_forced(is_forced):
    async def check():
        draining, drained = asyncio.Event(), asyncio.Event()

        def drain():
            draining.set()
            return nullcontext(drained.is_set)

        async with (
            running(drain=drain) as server,
            connect(f"ws://127.0.0.1:{server.port}", proxy=None) as websocket,
        ):
            server.handle_exit(signal.SIGINT, None)
            await draining.wait()
            assert not any(listener.is_serving() for listener in server.servers)
            assert await echoes(websocket)
            if is_forced:
                server.handle_exit(signal.SIGINT, None)
            else:
                drained.set()
            await server.task
            await websocket.wait_closed()

    # At its end, uvicorn raises each signal that it has handled once more.
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        asyncio.run(check())
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_log_keeps_only_why_a_shutdown_waits(caplog, monkeypatch):
    async def check():
        async with running() as server, connection(server, with_request=True):
            with pytest.raises(InvalidStatus):
                await connect(f"ws://127.0.0.1:{server.port}/refused", proxy=None)
            server.should_exit = True
            while "Waiting for" not in caplog.text:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "filters", [is_worth_logging])
    with caplog.at_level(logging.INFO, "uvicorn.error"):
        asyncio.run(check())
    messages = [record.message for record in caplog.records if record.name == "uvicorn.error"]
    assert all(message.startswith("Waiting for") for message in messages), messages
