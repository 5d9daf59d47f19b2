"""Decoding in worker processes, so that a file can neither crash the server nor hold up its event loop."""

import asyncio
import math
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from typing import IO, BinaryIO

import msgspec
import numpy as np

from stapes.audio.containers.selection import MAIN_TRACK, TrackChoice
from stapes.audio.messages import Accepted, Decoded, DecodeRequest, Failed, Message, Ready, Refused
from stapes.audio.recording import SAMPLE_RATE, Recording, stored_samples
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, StartupError, UnavailableError, no_room
from stapes.utils.priority import PrioritySemaphore, priority_of
from stapes.utils.processes import start_child
from stapes.utils.resources import usable_cores
from stapes.utils.threads import close_quickly

# The engine's threads have the cores, so a worker's libraries must not start pools of their own.
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
_MESSAGES: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
_RECEIVE_BYTES = 256 << 10

# One audio decoder keeps up with several cores of a CPU engine, but a GPU needs several decoders.
_CORES_PER_DECODER_ON_CPU, _CORES_PER_DECODER_ON_GPU = 6, 2
# Each is a process, so their number is bounded. The pool adds more for a while if files are slow.
_MAX_DECODERS = 16
# A worker may be found dead or stopped when it is given a file. So many are tried before the request fails.
_MAX_SUBMIT_ATTEMPTS = 3
# A worker may still be starting when it is given a file, so a short stall timeout does not apply to that.
_MIN_START_TIMEOUT_SECONDS = 60
# A file that takes longer than this frees its slot in the pool, so that short files need not wait for it.
# Its progress is checked at the same interval.
_SLOW_AFTER_SECONDS = 0.3
_SMALL_FILE_BYTES, _SMALL_WAV_BYTES = 2 << 20, 12 << 20  # A minute of audio seldom takes more.
_MAX_SLOW_FILES = 4  # Each takes a process beyond the pool's size.
# Starting a process costs about this much, so a cancelled file gets as long to finish before it is killed.
_CANCEL_GRACE_SECONDS = 0.3
# Speech detection shows no progress, so the stall timeout allows for it at this multiple of real time. It
# usually runs at some 700.
_MIN_VAD_SPEED = 50


class DecoderCrashError(InvalidRequestError):
    """The process ended while it read the file."""


class DecoderWorker:
    """A handle on one decoding process. It outlives the process, which `spawn` replaces."""

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._received = b""

    def spawn(self) -> None:
        self._socket, worker_socket = socket.socketpair()
        self._socket.setblocking(False)
        self._received = b""
        with worker_socket:
            descriptor = worker_socket.fileno()
            self._process = start_child(
                "stapes.audio.worker", [descriptor, self._max_seconds], [descriptor], _ONE_THREAD
            )

    async def submit(self, source: IO[bytes], output: IO[bytes], request: DecodeRequest) -> bool:
        """Hand over a file. Returns whether the process was alive to accept it."""
        if self._socket is None:
            return False
        try:
            socket.send_fds(self._socket, [b"\0"], [source.fileno(), output.fileno()])
            await asyncio.get_running_loop().sock_sendall(self._socket, msgspec.json.encode(request) + b"\n")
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
                data = await asyncio.get_running_loop().sock_recv(self._socket, _RECEIVE_BYTES)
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


class DecoderPool:
    """Decodes `size` files at once, and a few slow ones beside them. The rest wait, the small ones first."""

    def __init__(
        self, size: int = 2, *, limits: RequestLimits | None = None, has_priorities: bool = True
    ) -> None:
        """Without priorities, files are decoded in the order in which they come."""
        if size < 1:
            raise ValueError(f"size must be positive, not {size}")
        self.size = size
        self._has_priorities = has_priorities
        self._limits = limits or RequestLimits()
        self._workers = [DecoderWorker(self._limits.max_audio_seconds) for _ in range(size)]
        self._idle = list(self._workers)
        self._slots = PrioritySemaphore(size)
        # So that every large file can give up its slot once it turns out to be slow.
        self._large_files = PrioritySemaphore(max(_MAX_SLOW_FILES, size))
        self._slow: set[DecoderWorker] = set()
        self._jobs: set[asyncio.Task[Recording]] = set()
        self._running = False

    async def start(self) -> None:
        """Return once every worker is ready."""
        try:
            for worker in self._workers:
                worker.spawn()
            for worker in self._workers:
                message = await worker.receive()
                if not isinstance(message, Ready):
                    reason = message.reason if isinstance(message, Failed) else "it exited while starting"
                    raise StartupError(f"the audio decoder cannot start: {reason}")
        except BaseException:
            await self.close()
            raise
        self._running = True

    async def close(self) -> None:
        """End the workers. Requests still under way fail with `UnavailableError`."""
        self._running = False
        await asyncio.gather(*[worker.kill() for worker in self._workers])
        await asyncio.gather(*self._jobs, return_exceptions=True)
        for worker in self._workers:
            worker.disconnect()

    async def decode(
        self,
        file: BinaryIO,
        *,
        separate: bool = False,
        track: TrackChoice = MAIN_TRACK,
        raw: bool = False,
        priority: int = 0,
    ) -> Recording:
        """Decode the whole of `file`, which stays open. Cancelling this stops the work."""
        request = DecodeRequest(separate, track, raw)
        if not self._has_priorities:
            return await self._decode_in_turn(file, request, 0)
        if _is_small(file):
            return await self._decode_in_turn(file, request, priority_of(0, priority))
        async with self._large_files.held(rank := priority_of(math.inf, priority)):
            return await self._decode_in_turn(file, request, rank)

    async def _decode_in_turn(self, file: BinaryIO, request: DecodeRequest, priority: int) -> Recording:
        await self._slots.acquire(priority)
        self._jobs.add(job := asyncio.create_task(self._decode(file, request)))
        job.add_done_callback(self._jobs.discard)
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            job.add_done_callback(_discard_result)
            asyncio.get_running_loop().call_later(_CANCEL_GRACE_SECONDS, job.cancel)
            raise

    async def _decode(self, file: BinaryIO, request: DecodeRequest) -> Recording:
        if not self._idle:
            self._workers.append(spare := DecoderWorker(self._limits.max_audio_seconds))
            self._idle.append(spare)
        worker = self._idle.pop()
        try:
            with ExitStack() as on_exit, ExitStack() as on_failure:
                source, output = await asyncio.to_thread(_prepare_files, file)
                if source is not file:
                    on_exit.callback(close_quickly, source)
                on_failure.callback(close_quickly, output)
                match await self._run(worker, source, output, request):
                    case Decoded(speech, warnings, omissions, audio_track):
                        on_failure.pop_all()
                        rows = np.stack([np.frombuffer(row, np.uint8) for row in speech])
                        return Recording(output, rows, warnings, omissions, audio_track)
                    case Refused(reason, param):
                        raise InvalidRequestError(reason, param)
                    case Failed(reason):
                        raise UnavailableError(reason)
                    case _:
                        self._check_running()
                        raise DecoderCrashError("the audio decoder crashed on this file", param="file")
        finally:
            self._release(worker)

    async def _run(
        self, worker: DecoderWorker, source: IO[bytes], output: IO[bytes], request: DecodeRequest
    ) -> Message | None:
        """Decode one file on `worker`. Returns its reply, or None if it died on the file."""
        reply = None
        try:
            for _ in range(_MAX_SUBMIT_ATTEMPTS):
                self._check_running()
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(self._limits.stall_timeout, _MIN_START_TIMEOUT_SECONDS)):
                        if await worker.submit(source, output, request):
                            break
                self._replace(worker)  # It died or stopped while idle, which is no fault of this file.
            else:
                raise UnavailableError("the audio decoder cannot be restarted")
            reply = await self._wait_for_reply(worker, output)
            return reply
        finally:
            if reply is None:
                self._replace(worker)

    async def _wait_for_reply(self, worker: DecoderWorker, output: IO[bytes]) -> Message | None:
        """Wait for the worker's reply, and raise if its output stops growing for too long."""
        receiving = asyncio.create_task(worker.receive())
        samples, stalled = 0, 0.0
        try:
            while not (await asyncio.wait([receiving], timeout=_SLOW_AFTER_SECONDS))[0]:
                if worker not in self._slow and len(self._slow) < _MAX_SLOW_FILES:
                    self._slow.add(worker)
                    self._slots.release()
                before, samples = samples, stored_samples(output)
                stalled = stalled + _SLOW_AFTER_SECONDS if samples == before else 0
                vad_seconds = samples / SAMPLE_RATE / _MIN_VAD_SPEED
                what = "the audio decoder was stuck on this file for {} seconds"
                self._limits.check("stall_timeout", stalled - vad_seconds, what, "file")
            return receiving.result()
        finally:
            if receiving.cancel():  # It must let go of the socket before that is closed.
                await asyncio.wait([receiving])

    def _release(self, worker: DecoderWorker) -> None:
        """Free the worker's slot, and end the worker if the pool has enough idle ones."""
        if worker in self._slow:
            self._slow.remove(worker)
        else:
            self._slots.release()
        if len(self._idle) < self.size:
            self._idle.append(worker)
        else:
            worker.kill()
            worker.disconnect()
            self._workers.remove(worker)

    def _replace(self, worker: DecoderWorker) -> None:
        worker.kill()
        worker.disconnect()
        if self._running:
            with suppress(OSError):  # Out of memory or descriptors: the next request tries again.
                worker.spawn()

    def _check_running(self) -> None:
        if not self._running:
            raise UnavailableError("the audio decoder is not running")


def pool_for(settings: EngineSettings, limits: RequestLimits) -> DecoderPool:
    """A pool that keeps up with this engine, and follows its scheduling policy."""
    cores_per_decoder = _CORES_PER_DECODER_ON_GPU if settings.may_use_gpu else _CORES_PER_DECODER_ON_CPU
    size = min(-(-usable_cores() // cores_per_decoder), _MAX_DECODERS)
    return DecoderPool(size, limits=limits, has_priorities=settings.scheduling_policy == "priority")


def _is_small(file: BinaryIO) -> bool:
    file.seek(0)
    limit = _SMALL_WAV_BYTES if file.read(4) == b"RIFF" else _SMALL_FILE_BYTES
    return file.seek(0, os.SEEK_END) <= limit


def _discard_result(job: asyncio.Task[Recording]) -> None:
    if not job.cancelled() and job.exception() is None:
        job.result().close()


def _prepare_files(file: BinaryIO) -> tuple[IO[bytes], IO[bytes]]:
    """Return the upload as a file with a descriptor, and a file for its samples. This may block."""
    try:
        return _with_descriptor(file), tempfile.TemporaryFile()
    except OSError as error:
        raise no_room("the audio", error) from error


def _with_descriptor(file: BinaryIO) -> IO[bytes]:
    with suppress(OSError):
        descriptor = file.fileno()  # This moves a spooled upload from memory to an unnamed file.
        file.flush()
        # An archive member answers with the descriptor of the whole archive.
        if os.fstat(descriptor).st_size == file.seek(0, os.SEEK_END):
            return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    file.seek(0)
    shutil.copyfileobj(file, copy)
    copy.flush()
    return copy
