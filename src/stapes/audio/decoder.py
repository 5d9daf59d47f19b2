"""The server's end of one decoding process."""

import asyncio
import socket
import subprocess
from typing import IO

import msgspec

from stapes.audio.messages import Accepted, Message, Order, Ready
from stapes.children import start_child

_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
_MESSAGES: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Decoder:
    """One place in the pool, and the process that now fills it."""

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._received = b""

    def spawn(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._received = b""
        with theirs:
            descriptor = theirs.fileno()
            self._process = start_child(
                "stapes.audio.worker", [descriptor, self._max_seconds], [descriptor], _ONE_THREAD
            )

    async def offer(self, source: IO[bytes], output: IO[bytes], order: Order) -> bool:
        """Hand over a file, and say whether the process was alive to take it."""
        if self._socket is None:
            return False
        try:
            socket.send_fds(self._socket, [b"\0"], [source.fileno(), output.fileno()])
            await asyncio.get_running_loop().sock_sendall(self._socket, msgspec.json.encode(order) + b"\n")
        except ConnectionError:
            return False
        message = await self.receive()
        if isinstance(message, Ready):  # Nobody waited for a replacement to start.
            message = await self.receive()
        return isinstance(message, Accepted)

    async def receive(self) -> Message | None:
        """The next message, or None if the process has ended."""
        assert self._socket is not None
        while b"\n" not in self._received:
            try:
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 18)
            except ConnectionError:
                return None
            if not data:
                return None
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return _MESSAGES.decode(line)

    def kill(self) -> asyncio.Future[None]:
        """End the process at once. It is reaped in a thread, whether or not the result is awaited."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
        return asyncio.get_running_loop().run_in_executor(None, _reap, process)

    def disconnect(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


def _reap(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        process.wait()
