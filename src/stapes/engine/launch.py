"""Starting an engine's process. It is told its settings afterwards, over its socket.

Importing PyTorch is most of a server's start-up, and needs no settings. So `stapes serve` starts a spare
process before it has even read its flags, and this module imports nothing that is slow.
"""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from stapes.engine.metrics.shared_state import SharedState, new_shared_state_file
from stapes.utils.processes import start_child

WORKER = "stapes.engine.worker"


class EngineProcess:
    """A process that waits for a line of settings. A later rank gets the file where the ranks meet."""

    def __init__(self, log_level: int, rendezvous: int = -1) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs, open(new_shared_state_file(), "rb") as state_file:
            self.shared_state = SharedState(state_file.fileno())
            descriptors = [theirs.fileno(), state_file.fileno(), rendezvous]
            self.process = start_child(WORKER, [*descriptors, log_level], [d for d in descriptors if d >= 0])


_spare: list[EngineProcess] = []


def log_level() -> int:
    return logging.getLogger("stapes").getEffectiveLevel()


@contextmanager
def spare_process() -> Iterator[None]:
    """Within the block, a process is starting for `take_process`. It is ended if nobody takes it."""
    _spare.append(EngineProcess(log_level()))
    try:
        yield
    finally:
        end_spare_process()


def take_process() -> EngineProcess:
    """A process for the first rank of the first replica."""
    return _spare.pop() if _spare else EngineProcess(log_level())


def end_spare_process() -> None:
    while _spare:
        spare = _spare.pop()
        spare.process.kill()
        spare.process.wait()
        spare.connection.close()
