"""The engine behind a socket, in a process of its own or on a thread of the Python API's."""

import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat

from stapes.config.engine import EngineSettings
from stapes.engine.client.process import BROKE_DOWN, Followers
from stapes.engine.client.transport import frame, read_frame
from stapes.engine.decoder.stepper import Breakdown
from stapes.engine.messages import (
    Abort,
    CannotStart,
    GenerateRequest,
    Message,
    ProfileRequest,
    SpeakerRequest,
    Step,
    TensorRequest,
)
from stapes.engine.metrics.shared_state import SharedState
from stapes.errors import StartupError
from stapes.utils.logs import log_to_stderr
from stapes.utils.processes import end_with_parent

log = logging.getLogger(__name__)

Inbox = queue.SimpleQueue[Message | None]


def serve(
    connection: socket.socket,
    journal: SharedState,
    settings: EngineSettings,
    end_process: Callable[[int], None] | None = None,
    meeting: int = -1,
) -> None:
    """Load the model and answer requests until the client hangs up. A later rank's client is the first."""
    inbox = Inbox()
    threading.Thread(target=_receive, args=(connection, inbox, end_process), daemon=True).start()
    try:
        with suppress(ConnectionError):
            _run(connection, journal, settings, inbox, meeting, serving=end_process is not None)
    except Breakdown as breakdown:
        log.error("The engine cannot go on", exc_info=breakdown.__cause__)
        if end_process:
            end_process(BROKE_DOWN)
    finally:
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _run(
    connection: socket.socket,
    journal: SharedState,
    settings: EngineSettings,
    inbox: Inbox,
    meeting: int,
    *,
    serving: bool,
) -> None:
    _shorten_spinning()
    leads = settings.rank == 0
    try:
        followers = Followers(settings, connection) if leads and settings.tensor_parallel_size > 1 else None
        # Importing PyTorch can fail too.
        from stapes.engine.metrics.profiler import Profiler
        from stapes.engine.startup.loader import load_engine
        from stapes.engine.startup.placement import take_place
        from stapes.engine.steppers.speaker import Errands

        place = take_place(settings, f"/dev/fd/{followers.meeting if followers else meeting}")
        engine, ready = load_engine(settings, place, serving=serving)
    except Exception as error:
        if not isinstance(error, StartupError):
            log.exception("The engine could not start")
        connection.sendall(frame([CannotStart(str(error) or repr(error))]))
        if not leads:
            inbox.get()  # Or the first rank might report our leaving before it has read the reason.
        return

    def report(messages: list[Message]) -> None:
        if messages and leads:
            connection.sendall(frame(messages))

    report([ready])
    engine.journal = journal
    profiler = Profiler(settings, place, journal)
    errands = Errands(ready.max_model_len * engine.spec.hidden_size)
    turns = (
        _with_steps(inbox, journal, lambda: engine.busy or errands.busy)
        if leads
        else map(Inbox.get, repeat(inbox))
    )
    for message in turns:
        if followers and isinstance(message, GenerateRequest | ProfileRequest | Abort | Step):
            followers.tell(message)
        match message:
            case Step():
                profiler.run(lambda: report([*engine.step(), *errands.step(journal)]))
            case GenerateRequest():
                engine.add(message)
            case SpeakerRequest() | TensorRequest():
                errands.add(message)
            case ProfileRequest():
                report([profiler.answer(message)])
            case Abort(request_id):
                errands.cancel(request_id)
                engine.cancel(request_id)
            case None:
                return


def _shorten_spinning() -> None:
    """By default a waiting thread spins for milliseconds, and one busy neighbour on our cores then makes
    every step many times slower. These are read when PyTorch is imported; the second by Intel's OpenMP."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "4000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")


def _with_steps(inbox: Inbox, journal: SharedState, is_busy: Callable[[], bool]) -> Iterator[Message | None]:
    while True:
        while not is_busy() or not inbox.empty():
            if journal.ids:
                journal.note(())
            yield inbox.get()
        yield Step()


def _receive(connection: socket.socket, inbox: Inbox, end_process: Callable[[int], None] | None) -> None:
    try:
        with suppress(OSError), connection.makefile("rb") as stream:
            while messages := read_frame(stream):
                for message in messages:
                    inbox.put(message)
    finally:
        inbox.put(None)
        if end_process:
            end_process(0)  # At once, even in the middle of a download: it must not outlive its parent.


if __name__ == "__main__":
    end_with_parent()
    descriptor, journal_descriptor, meeting_descriptor, log_level = map(int, sys.argv[1:5])
    log_to_stderr(log_level)
    serve(
        socket.socket(fileno=descriptor),
        SharedState(journal_descriptor),
        EngineSettings.from_json(sys.argv[5]),
        os._exit,
        meeting_descriptor,
    )
