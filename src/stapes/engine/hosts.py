"""The two places where an engine can run."""

import json
import logging
import socket
import subprocess
import sys
import threading
from dataclasses import asdict
from typing import Protocol

from stapes.settings import EngineSettings


class Host(Protocol):
    """An engine that is starting or running. Closing `connection` ends it."""

    connection: socket.socket

    def wait(self) -> str:
        """Block until the engine has ended, and say how."""


class ProcessHost:
    def __init__(self, settings: EngineSettings) -> None:
        self.connection, theirs = socket.socketpair()
        level = logging.getLogger("stapes").getEffectiveLevel()
        with theirs:
            arguments = [str(theirs.fileno()), str(level), json.dumps(asdict(settings))]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stapes.engine.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which lets running requests finish.
            )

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
        self._thread = threading.Thread(
            target=serve, args=(theirs, settings), name="stapes-engine", daemon=True
        )
        self._thread.start()

    def wait(self) -> str:
        self._thread.join()
        return "its thread ended"
