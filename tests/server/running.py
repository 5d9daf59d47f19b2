"""A real `stapes serve` on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import httpx
import openai
import psutil

from stapes.config.server import ServerOptions
from stapes.server.app import create_app
from tests.spoken import DOOR


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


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
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect((request.url.host, request.url.port))
    connection.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
    return connection


def read_all(connection):
    received = bytearray()
    with suppress(ConnectionError):
        while data := connection.recv(65536):
            received += data
    return bytes(received)


@contextmanager
def faulty_serving(folder, *arguments, variables=None, **options):
    """With the faults of injected/. `held()` gives the engine's sequences and its pages in use."""
    paths = filter(None, [str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")])
    hooks = {"PYTHONPATH": os.pathsep.join(paths), "FAULTS_FOLDER": str(folder)}
    with serving(folder, *arguments, variables=hooks | (variables or {}), **options) as server:
        server.folder = folder
        server.held = lambda: tuple(map(int, (folder / "held").read_text().split()))
        yield server


@contextmanager
def serving(folder, *arguments, variables=None, wrapper=()):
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

    def engine():
        return next(child for child in process.children() if "stapes.engine.worker" in child.cmdline())

    try:
        url = wait_for(address, 600)[1]
        with (
            httpx.Client(base_url=url, timeout=120, limits=httpx.Limits(keepalive_expiry=1)) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ):
            yield SimpleNamespace(
                process=process,
                log=log,
                http=http,
                client=client,
                audio=client.audio,
                models=client.models,
                engine=engine,
            )
    finally:
        if process.poll() is None:
            process.terminate()
            try:
                process.wait(30)
            except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.kill()
                raise
