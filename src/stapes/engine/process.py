"""Where an engine runs: in a child process or on a thread, with a process for each further rank."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from stapes.config.engine import EngineSettings
from stapes.engine.launch import EngineProcess, log_level, take_process
from stapes.engine.messages import Message
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.serialization import encode_frame, read_frame

log = logging.getLogger(__name__)

FATAL_EXIT_STATUS = 70
# An engine exits as soon as its socket closes. One that has not by then is stuck, and is killed.
_EXIT_TIMEOUT_SECONDS = 5


class Host(Protocol):
    """An engine that is starting or running. Closing `connection` ends it."""

    connection: socket.socket
    shared_state: SharedState

    def kill(self) -> None: ...

    def wait(self) -> str:
        """Block until the engine has ended, and say how."""


class ProcessHost:
    def __init__(self, settings: EngineSettings, rendezvous: int = -1) -> None:
        """A later rank gets the descriptor of the file where the ranks meet."""
        if settings.rank or settings.replica:  # It would only repeat what the first process logs.
            started = EngineProcess(max(log_level(), logging.WARNING), rendezvous)
        else:
            started = take_process()
        self.process, self.connection = started.process, started.connection
        self.shared_state = started.shared_state
        with suppress(ConnectionError):  # Its death is found when its greeting is awaited.
            self.connection.sendall(settings.to_json().encode() + b"\n")

    def kill(self) -> None:
        self.process.kill()

    def wait(self) -> str:
        try:
            status = self.process.wait(timeout=_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        if status == FATAL_EXIT_STATUS:
            return "its GPU or one of its ranks failed"
        if status == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        return f"it ended on signal {-status}" if status < 0 else f"it exited with status {status}"


class ThreadHost:
    def __init__(
        self, serve: Callable[[socket.socket, SharedState, EngineSettings], None], settings: EngineSettings
    ) -> None:
        self.connection, theirs = socket.socketpair()
        self.shared_state = SharedState()
        self._thread = threading.Thread(
            target=serve, args=(theirs, self.shared_state, settings), name="stapes-engine", daemon=True
        )
        self._thread.start()

    def kill(self) -> None:
        raise AssertionError("a thread cannot be killed, so it is given no time limit")

    def wait(self) -> str:
        self._thread.join()
        return "its thread ended"


class Followers:
    """The processes of all tensor-parallel ranks but the first, which starts them.

    They end with this process, and it ends with any of them, so the supervisor restarts the whole group.
    """

    def __init__(self, settings: EngineSettings, client: socket.socket) -> None:
        self._client = client
        with tempfile.TemporaryFile() as file:
            self.rendezvous = os.dup(file.fileno())
        self._hosts = {
            rank: ProcessHost(replace(settings, rank=rank), self.rendezvous)
            for rank in range(1, settings.tensor_parallel_size)
        }
        for rank in self._hosts:
            threading.Thread(target=self._exit_with, args=(rank,), daemon=True).start()

    def broadcast(self, message: Message) -> None:
        frame = encode_frame([message])
        for host in self._hosts.values():
            host.connection.sendall(frame)

    def _exit_with(self, rank: int) -> None:
        """End this process once a follower has gone. A follower sends nothing but why it cannot start."""
        try:
            cannot_start = None
            with suppress(OSError):
                cannot_start = read_frame(self._hosts[rank].connection.makefile("rb"))
            if cannot_start:
                self._client.sendall(encode_frame(cannot_start))
            else:
                log.error("Rank %d is gone: %s", rank, self._hosts[rank].wait())
        finally:
            os._exit(FATAL_EXIT_STATUS)
