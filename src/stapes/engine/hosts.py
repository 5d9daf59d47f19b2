"""The two places where an engine can run."""

import logging
import socket
import subprocess
import threading
from typing import Protocol

from stapes.children import start_child
from stapes.engine.journal import Journal, new_journal_file
from stapes.settings import EngineSettings


class Host(Protocol):
    """An engine that is starting or running. Closing `connection` ends it."""

    connection: socket.socket
    journal: Journal

    def kill(self) -> None: ...

    def wait(self) -> str:
        """Block until the engine has ended, and say how."""


class ProcessHost:
    def __init__(self, settings: EngineSettings) -> None:
        self.connection, theirs = socket.socketpair()
        level = logging.getLogger("stapes").getEffectiveLevel()
        with theirs, open(new_journal_file(), "rb") as journal:
            self.journal = Journal(journal.fileno())
            descriptors = [theirs.fileno(), journal.fileno()]
            arguments = [*descriptors, level, settings.to_json()]
            self.process = start_child("stapes.engine.worker", arguments, descriptors)

    def kill(self) -> None:
        self.process.kill()

    def wait(self) -> str:
        try:
            status = self.process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        if status == -9:
            return "it was killed, perhaps for lack of memory"
        return f"it ended on signal {-status}" if status < 0 else f"it exited with status {status}"


class ThreadHost:
    def __init__(self, settings: EngineSettings) -> None:
        from stapes.engine.worker import serve

        self.connection, theirs = socket.socketpair()
        self.journal = Journal()
        self._thread = threading.Thread(
            target=serve, args=(theirs, self.journal, settings), name="stapes-engine", daemon=True
        )
        self._thread.start()

    def kill(self) -> None:
        raise AssertionError("a thread cannot be killed, so it is given no time limit")

    def wait(self) -> str:
        self._thread.join()
        return "its thread ended"
