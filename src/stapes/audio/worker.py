"""A process that decodes one file at a time for the pool: `worker SOCKET_DESCRIPTOR MAX_SECONDS`."""

import os
import resource
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from stapes.audio.containers.source import Content
from stapes.audio.convert import BLOCK_SAMPLES, Gap, PcmBlock, write_samples
from stapes.audio.messages import Accepted, Decoded, DecodeRequest, Failed, Message, Ready, Refused
from stapes.audio.recording import SAMPLE_RATE
from stapes.audio.vad import detect_speech, warm_up
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, StapesError
from stapes.utils.heap import keep_freed_memory
from stapes.utils.processes import end_with_parent
from stapes.utils.resources import memory_limit

# A header can ask a demuxer for any amount. The index of a day's video takes a tenth of this.
_MAX_MEMORY_BYTES = min(2 << 30, memory_limit())
# Freed memory that stays mapped, so that each block of samples does not fault it in again.
_KEPT_HEAP_BYTES = 32 << 20
# A file that takes longer than this leaves most of its core to the engine and to short files.
_SLOW_AFTER_SECONDS, _SLOW_NICENESS = 0.3, 10


class _YieldingRunner:
    """Runs work on a thread, whose priority drops if it takes long. Only a new thread can have it back."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._thread_id = self._executor.submit(threading.get_native_id).result()

    def run(self, work: Callable[[], Message]) -> Message:
        result = self._executor.submit(work)
        if not wait([result], _SLOW_AFTER_SECONDS).done and sys.platform == "linux":
            os.setpriority(os.PRIO_PROCESS, self._thread_id, os.nice(0) + _SLOW_NICENESS)
            self._executor.shutdown()
            self._start()
        return result.result()


def _raw_blocks(content: Content) -> Iterator[PcmBlock]:
    if content.size < 2:
        raise InvalidRequestError("the file is empty", "file")
    while len(data := content.read(2 * BLOCK_SAMPLES)) > 1:
        yield PcmBlock(np.frombuffer(data, "<i2", len(data) // 2)[None], SAMPLE_RATE)


def serve(pool: socket.socket, limits: RequestLimits) -> None:
    """Answer the pool's requests until it closes the socket."""

    def send(message: Message) -> None:
        pool.sendall(msgspec.json.encode(message) + b"\n")

    try:
        from stapes.audio.containers.track import read_track
    except ImportError as error:
        send(Failed(f"PyAV cannot be imported ({error}); run `pip install --force-reinstall av`"))
        return
    try:
        keep_freed_memory(_KEPT_HEAP_BYTES)
        warm_up()
    except StapesError as error:
        send(Failed(str(error)))
        return

    def decode(source: int, output: int, request: DecodeRequest) -> Message:
        # The descriptor shares its position with the pool's file, which `pread` leaves alone.
        content = Content(lambda offset, count: os.pread(source, count, offset), os.fstat(source).st_size)
        warnings: list[str] = []
        tracks: list[int] = []
        samples = open(output, "wb")  # noqa: SIM115
        try:
            pieces: Iterable[PcmBlock | Gap]
            if request.raw and content.read_at(0, 4) != b"RIFF":
                pieces = _raw_blocks(content)
            else:
                pieces = read_track(content, warnings, request.track, limits, request.separate, tracks.append)
            channels, omissions = write_samples(pieces, samples, limits, separate=request.separate)
            speech = [row.tobytes() for row in detect_speech(samples, channels)]
            return Decoded(speech, warnings, omissions, tracks[0] if tracks else None)
        except InvalidRequestError as error:
            return Refused(str(error), error.param)
        except MemoryError:
            message = f"decoding the file takes more than the limit of {_MAX_MEMORY_BYTES} bytes"
            return Refused(message, "file")
        except StapesError as error:
            return Failed(str(error))
        finally:
            os.close(source)
            samples.raw.close()  # Without a flush, which on a full disk would raise again.

    runner = _YieldingRunner()
    send(Ready())
    requests = pool.makefile("rb")  # It cannot read ahead, as the pool waits for each answer.
    while True:
        _, descriptors, *_ = socket.recv_fds(pool, 1, 2)
        if not (descriptors and (request := requests.readline())):
            return
        source, output = descriptors
        send(Accepted())
        send(runner.run(partial(decode, source, output, msgspec.json.decode(request, type=DecodeRequest))))


if __name__ == "__main__":
    end_with_parent()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    with suppress(ConnectionError), socket.socket(fileno=int(sys.argv[1])) as connection:
        serve(connection, RequestLimits(max_audio_seconds=float(sys.argv[2])))
