"""Servers on loopback: `stapes serve` as a process, and the same server on a thread of the test's process.

A process costs seconds, most of them for importing PyTorch. Use one only to test signals, exit statuses or
the death of an engine.
"""

import logging
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from unittest.mock import MagicMock, patch

import httpx
import openai
import psutil
from anyio.from_thread import start_blocking_portal

from stapes.cli.main import main
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.registry import open_model
from stapes.server import launcher
from stapes.server.app import create_app
from stapes.server.state import ServerState, open_state, running_jobs
from tests.spoken import DOOR

MODEL = "openai/whisper-tiny"
# Only a failing test waits this long, so it can be generous to a slow and busy machine.
TIMEOUT_SECONDS = 120


class Server:
    """The clients of a running server, and its folder, which holds its log."""

    def __init__(self, stack, url, folder, process):
        self.folder, self.log, self.process = folder, folder / "server.log", process
        # The server may close a connection that has been idle for its --stall-timeout.
        limits = httpx.Limits(keepalive_expiry=0.2)
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits))
        self.client = stack.enter_context(
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        )
        self.audio, self.models = self.client.audio, self.client.models

    def engine(self):
        """The engine's process."""
        return next(child for child in self.process.children() if "stapes.engine.worker" in child.cmdline())

    def held(self):
        """The engine's sequences and its pages in use. This needs the hooks of injected/."""
        return tuple(map(int, (self.folder / "held").read_text().split()))


@contextmanager
def serving(folder, *arguments, variables=None, wrapper=()):
    """Run `stapes serve` with these arguments and environment variables, under the command `wrapper`."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = psutil.Popen(
            [*wrapper, sys.executable, "-m", "stapes", "serve", "--port", "0", *arguments],
            stderr=output,
            env=os.environ | (variables or {}),
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Ready at (\S+)\n", log.read_text())

    try:
        with ExitStack() as stack:
            yield Server(stack, wait_for(address, 600)[1], folder, process)  # It may download the model.
    finally:
        if process.poll() is None:
            process.terminate()
            try:
                process.wait(30)
            except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.kill()
                raise


class ThreadServer(Server):
    """uvicorn around the real application, on the event loop of `portal`."""

    def __init__(self, stack, folder, portal, state, options, port=0):
        self._portal, self._state = portal, state
        listener = stack.enter_context(launcher.bind("127.0.0.1", port))
        self._uvicorn = launcher.make_http_server(state, options)
        listener.listen(self._uvicorn.config.backlog)
        url = options.url(*listener.getsockname())
        self._serving = portal.start_task_soon(self._uvicorn.serve, [listener])
        stack.callback(self.wait)
        stack.callback(self.terminate)
        super().__init__(stack, url, folder, psutil.Process())

    def terminate(self):
        """Begin a shutdown, as SIGTERM does."""
        self._uvicorn.should_exit = True

    def wait(self):
        self._serving.result(TIMEOUT_SECONDS)

    @contextmanager
    def with_flags(self, *flags, port=0):
        """Another server over this one's model and audio decoders, which starts in milliseconds.

        It has only these flags for its keys, TLS, origins and limits. The decoders keep their own limits.
        """
        _, options = parse_flags(MODEL, *flags)
        state = ServerState(self._state.registry, self._state.decoders, options.limits)
        with ExitStack() as stack:
            if options.data_dir:
                stack.enter_context(self._portal.wrap_async_context_manager(running_jobs(state, options)))
            yield ThreadServer(stack, self.folder, self._portal, state, options, port)


@contextmanager
def serving_in_process(folder, *arguments):
    """Like `serving`, but the web server and the engine are threads. The audio decoders are processes."""
    settings, options = parse_flags(*arguments)
    settings, family = open_model(settings)
    with ExitStack() as stack:
        stack.enter_context(logging_to(folder / "server.log"))
        portal = stack.enter_context(start_blocking_portal())
        engine = portal.call(AsyncEngine, settings, None)
        stack.callback(engine.wait)
        state = stack.enter_context(
            portal.wrap_async_context_manager(open_state(engine, family, settings, options))
        )
        portal.call(engine.start)
        options = replace(options, data_dir=options.data_dir or str(folder / "data"))
        stack.enter_context(portal.wrap_async_context_manager(running_jobs(state, options)))
        yield ThreadServer(stack, folder, portal, state, options)


def parse_flags(*arguments):
    """The engine's settings and the server's options that `stapes serve` would run with."""
    with patch.object(launcher, "run_server") as run_server:
        assert main(["serve", *map(str, arguments)]) == 0
    return run_server.call_args.args


@contextmanager
def logging_to(path):
    handler = logging.FileHandler(path)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.close()


def wait_for(condition, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def every_route():
    paths = create_app(MagicMock(), ServerOptions()).openapi()["paths"]
    return [(method.upper(), re.sub("{.*}", "a", path)) for path in paths for method in paths[path]]


def post(server, audio=None, route="transcriptions", **fields):
    audio = DOOR.path.read_bytes() if audio is None else audio
    return server.http.post(f"/v1/audio/{route}", files={"file": ("a.wav", audio)}, data=fields)


def raw_post(server, route, **parts):
    """A connection on which the request has been sent, and which takes in little of the reply by itself."""
    request = server.http.build_request("POST", route, **parts)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    data = f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + request.read()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.connect((request.url.host, request.url.port))
    connection.sendall(data)
    return connection


def read_all(connection):
    received = bytearray()
    with suppress(ConnectionError):
        while data := connection.recv(65536):
            received += data
    return bytes(received)
