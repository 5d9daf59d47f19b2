"""The two places where an engine can run."""

import logging
import socket
import subprocess
import threading
from typing import Protocol

from stapes.children import start_child
from stapes.engine.journal import Journal, new_journal_file
from stapes.settings import EngineSettings

BROKE_DOWN = 70  # an exit status


class Host(Protocol):
    """An engine that is starting or running. Closing `connection` ends it."""

    connection: socket.socket
    journal: Journal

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
            self.journal = Journal(journal.fileno())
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
