"""Starting an engine's server on loopback, waiting until it is ready, and stopping all of it."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.engines.engine import HOST, Launch
from benchmarks.errors import EngineError
from benchmarks.memory import PeakMemory

READY_TIMEOUT_SECONDS = 900
STOP_TIMEOUT_SECONDS = 15
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    startup_seconds: float
    version: dict[str, object]  # the body of GET /version
    memory: PeakMemory  # from launch; final once the server has stopped


@contextlib.contextmanager
def run_server(launch: Launch, log: Path) -> Iterator[Server]:
    port = _free_port()
    url = f"http://{HOST}:{port}"
    with log.open("wb") as output, httpx.Client(base_url=url, trust_env=False) as http:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*launch.command, "--port", str(port)],
            env=os.environ | launch.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # one process group, so that no worker outlives its turn
        )
        try:
            with PeakMemory(process.pid) as memory:
                _wait_until_ready(process, http, log)
                startup_seconds = time.perf_counter() - start
                version = http.get("/version").raise_for_status().json()
                yield Server(url, process.pid, startup_seconds, version, memory)
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _wait_until_ready(process: subprocess.Popen[bytes], http: httpx.Client, log: Path) -> None:
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise EngineError.from_log(f"the server exited with status {process.returncode}", log)
        with contextlib.suppress(httpx.TransportError):
            if http.get("/health").status_code == 200:
                return
        time.sleep(POLL_SECONDS)
    raise EngineError.from_log(f"the server was not ready after {READY_TIMEOUT_SECONDS} s", log)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
