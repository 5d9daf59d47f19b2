"""The first rank's hold on the others.

Each rank runs a whole engine on its shard. Given the same messages between the same steps, they all take the
same decisions, so nothing else needs to pass between them but the layers' sums.
"""

import logging
import os
import socket
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace

from stapes.engine.hosts import BROKE_DOWN, ProcessHost
from stapes.engine.messages import Message
from stapes.engine.wire import frame, read_frame
from stapes.settings import EngineSettings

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
