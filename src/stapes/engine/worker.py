"""The engine behind a socket. The server runs this in a process of its own; the Python API, in a thread."""

import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from stapes.children import end_with_parent
from stapes.engine.journal import Journal
from stapes.engine.messages import (
    Cancel,
    CannotStart,
    Message,
    ProfileRequest,
    Request,
    TensorRequest,
    VoiceRequest,
)
from stapes.engine.wire import HEADER_BYTES, frame, parse
from stapes.errors import StartupError
from stapes.logs import log_to_stderr
from stapes.settings import EngineSettings
from stapes.settings.profiler import ProfilerSettings

log = logging.getLogger(__name__)

Inbox = queue.SimpleQueue[Message | None]


def serve(
    connection: socket.socket,
    journal: Journal,
    settings: EngineSettings,
    on_hang_up: Callable[[], None] | None = None,
) -> None:
    """Load the model and answer requests until the client hangs up."""
    inbox = Inbox()
    threading.Thread(target=_receive, args=(connection, inbox, on_hang_up), daemon=True).start()
    try:
        with suppress(ConnectionError):
            _run(connection, journal, settings, inbox)
    finally:
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _run(connection: socket.socket, journal: Journal, settings: EngineSettings, inbox: Inbox) -> None:
    # Read when PyTorch is imported. By default a waiting thread spins for milliseconds, and one busy
    # neighbour on our cores then makes every step many times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "4000")
    try:
        # Importing PyTorch can fail too.
        from stapes.engine.errands import Errands
        from stapes.engine.loader import load_engine
        from stapes.engine.profiler import Profiler

        engine, ready = load_engine(settings)
    except Exception as error:
        if not isinstance(error, StartupError):
            log.exception("The engine could not start")
        connection.sendall(frame([CannotStart(str(error) or repr(error))]))
        return
    connection.sendall(frame([ready]))

    engine.journal = journal
    profiler = Profiler(settings.profiler_config or ProfilerSettings(), journal)
    errands = Errands(ready.max_model_len * engine.spec.hidden_size)

    def step() -> None:
        if reports := [*engine.step(), *errands.step(journal)]:
            connection.sendall(frame(reports))

    while True:
        while not (engine.busy or errands.busy) or not inbox.empty():
            if journal.ids:
                journal.note(())
            match inbox.get():
                case Request() as request:
                    engine.add(request)
                case VoiceRequest() | TensorRequest() as errand:
                    errands.add(errand)
                case ProfileRequest() as asked:
                    connection.sendall(frame([profiler.answer(asked)]))
                case Cancel(request_id):
                    errands.cancel(request_id)
                    engine.cancel(request_id)
                case None:
                    return
        profiler.run(step)


def _receive(connection: socket.socket, inbox: Inbox, on_hang_up: Callable[[], None] | None) -> None:
    try:
        with suppress(OSError), connection.makefile("rb") as stream:
            while header := stream.read(HEADER_BYTES):
                body = stream.read(size := int.from_bytes(header))
                for message in parse(body) if len(body) == size else ():
                    inbox.put(message)
    finally:
        inbox.put(None)
        if on_hang_up:
            on_hang_up()


if __name__ == "__main__":
    end_with_parent()
    descriptor, journal_descriptor, log_level, encoded_settings = sys.argv[1:]
    log_to_stderr(int(log_level))
    serve(
        socket.socket(fileno=int(descriptor)),
        Journal(int(journal_descriptor)),
        EngineSettings.from_json(encoded_settings),
        # At once, even in the middle of a download: this process must not outlive its parent.
        on_hang_up=lambda: os._exit(0),
    )
