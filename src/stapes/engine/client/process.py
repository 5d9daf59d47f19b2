"""Where an engine runs: in a child process or on a thread, with a process for each further rank.

Each rank runs a whole engine on its shard. Given the same messages between the same steps, they all take the
same decisions, so nothing else needs to pass between them but the layers' sums.
"""

import logging
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from stapes.config.engine import EngineSettings
from stapes.engine.client.transport import frame, read_frame
from stapes.engine.messages import Message
from stapes.engine.metrics.shared_state import SharedState, new_journal_file
from stapes.utils.processes import start_child

BROKE_DOWN = 70  # an exit status


class Host(Protocol):
    """An engine that is starting or running. Closing `connection` ends it."""

    connection: socket.socket
    journal: SharedState

    def kill(self) -> None: ...

    def wait(self) -> str:
        """Block until the engine has ended, and say how."""


class ProcessHost:
    def __init__(self, settings: EngineSettings, meeting: int = -1) -> None:
        """A later rank is given the descriptor of the file where the ranks meet."""
        self.connection, theirs = socket.socketpair()
        level = logging.getLogger("stapes").getEffectiveLevel()
        if settings.rank or settings.replica:  # The first process says the same.
            level = max(level, logging.WARNING)
        with theirs, open(new_journal_file(), "rb") as journal:
            self.journal = SharedState(journal.fileno())
            descriptors = [theirs.fileno(), journal.fileno(), meeting]
            arguments = [*descriptors, level, settings.to_json()]
            self.process = start_child("stapes.engine.worker", arguments, [d for d in descriptors if d >= 0])

    def kill(self) -> None:
        self.process.kill()

    def wait(self) -> str:
        try:
            status = self.process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        if status == BROKE_DOWN:
            return "its GPU or one of its ranks failed"
        if status == -9:
            return "it was killed, perhaps for lack of memory"
        return f"it ended on signal {-status}" if status < 0 else f"it exited with status {status}"


class ThreadHost:
    def __init__(self, settings: EngineSettings) -> None:
        from stapes.engine.worker import serve

        self.connection, theirs = socket.socketpair()
        self.journal = SharedState()
        self._thread = threading.Thread(
            target=serve, args=(theirs, self.journal, settings), name="stapes-engine", daemon=True
        )
        self._thread.start()

    def kill(self) -> None:
        raise AssertionError("a thread cannot be killed, so it is given no time limit")

    def wait(self) -> str:
        self._thread.join()
        return "its thread ended"


log = logging.getLogger(__name__)


class Followers:
    """They end with this process, and it ends with any of them, so the supervisor restarts the group."""

    def __init__(self, settings: EngineSettings, client: socket.socket) -> None:
        self._client = client
        with tempfile.TemporaryFile() as file:
            self.meeting = os.dup(file.fileno())
        ranks = range(1, settings.tensor_parallel_size)
        self._hosts = {rank: ProcessHost(replace(settings, rank=rank), self.meeting) for rank in ranks}
        for rank in ranks:
            threading.Thread(target=self._watch, args=(rank,), daemon=True).start()

    def tell(self, message: Message) -> None:
        data = frame([message])
        for host in self._hosts.values():
            host.connection.sendall(data)

    def _watch(self, rank: int) -> None:
        """A follower speaks only to say why it cannot start."""
        try:
            complaint = None
            with suppress(OSError):
                complaint = read_frame(self._hosts[rank].connection.makefile("rb"))
            if complaint:
                self._client.sendall(frame(complaint))
            else:
                log.error("Rank %d is gone: %s", rank, self._hosts[rank].wait())
        finally:
            os._exit(BROKE_DOWN)
