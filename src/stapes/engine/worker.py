"""The engine's entry point: it loads the model and runs an `EngineCore` behind a socket.

A server runs this module as a process, and the Python API runs `serve` on a thread. Importing it loads no
PyTorch, since the web process does so too.
"""

import importlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stapes.config.engine import EngineSettings
from stapes.engine.core import EngineCore, Inbox
from stapes.engine.messages import CannotStart, EngineInfo, Report
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.process import FATAL_EXIT_STATUS, Followers
from stapes.engine.serialization import encode_frame, read_frame
from stapes.engine.stepper import FatalEngineError, Stepper
from stapes.errors import MEMORY_REMEDY, StartupError, is_out_of_memory
from stapes.utils.heap import collecting_rarely
from stapes.utils.logs import log_to_stderr
from stapes.utils.processes import end_with_parent

log = logging.getLogger(__name__)

# How long OpenMP's idle threads spin before they sleep: 4,000 iterations in place of 300,000 for GNU's, and
# 1 ms for Intel's. With the defaults, one busy neighbour on our cores makes every step many times slower.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "4000", "KMP_BLOCKTIME": "1"}


def serve(
    connection: socket.socket,
    shared_state: SharedState,
    settings: EngineSettings,
    exit_process: Callable[[int], None] | None = None,
    rendezvous: int = -1,
) -> None:
    """Load the model and answer requests until the client hangs up. A later rank's client is the first.

    `exit_process` is given if the engine has the process to itself.
    """
    inbox = Inbox()
    threading.Thread(target=_receive, args=(connection, inbox, exit_process), daemon=True).start()
    try:
        with suppress(ConnectionError):
            _run(connection, shared_state, settings, inbox, rendezvous, serving=exit_process is not None)
    except FatalEngineError as error:
        log.error("The engine cannot go on", exc_info=error.__cause__)
        if exit_process:
            exit_process(FATAL_EXIT_STATUS)
    finally:
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _run(
    connection: socket.socket,
    shared_state: SharedState,
    settings: EngineSettings,
    inbox: Inbox,
    rendezvous: int,
    *,
    serving: bool,
) -> None:
    _shorten_spinning()
    is_leader = settings.rank == 0

    def send(reports: list[Report]) -> None:
        if is_leader:
            connection.sendall(encode_frame(reports))

    broadcast = None
    try:
        if is_leader and settings.tensor_parallel_size > 1:
            followers = Followers(settings, connection)
            broadcast, rendezvous = followers.broadcast, followers.rendezvous
        core, info = _load_core(settings, shared_state, send, rendezvous, serving=serving)
    except Exception as error:
        reason = str(error) or repr(error)
        if is_out_of_memory(error):
            reason = f"there is too little memory for {settings.model}; {MEMORY_REMEDY}"
        elif not isinstance(error, StartupError):
            log.exception("The engine could not start")
        connection.sendall(encode_frame([CannotStart(reason)]))
        if not is_leader:
            inbox.get()  # Otherwise the first rank might report our exit before it has read the reason.
        return
    if is_leader:
        connection.sendall(encode_frame([info]))
        core.lead(inbox, broadcast)
    else:
        core.follow(inbox)


@collecting_rarely()
def _load_core(
    settings: EngineSettings,
    shared_state: SharedState,
    send: Callable[[list[Report]], None],
    rendezvous: int,
    *,
    serving: bool,
) -> tuple[EngineCore, EngineInfo]:
    # These import PyTorch. If that fails, the client is told as for any other failed start.
    from stapes.engine.metrics.profiler import Profiler
    from stapes.engine.startup.loader import load_engine
    from stapes.engine.startup.placement import claim_placement
    from stapes.engine.steppers.speaker import SpeakerStepper
    from stapes.engine.steppers.tensors import TensorStepper

    placement = claim_placement(settings, f"/dev/fd/{rendezvous}")
    model, info = load_engine(settings, placement, shared_state, serving=serving)
    int8 = info.quantization == "int8"
    speakers = SpeakerStepper(shared_state, placement.device, int8=int8, rival=lambda: core.most_urgent())
    profiler = Profiler(settings, placement.device, placement.group, shared_state)
    steppers: list[Stepper[Any]] = [model, speakers, TensorStepper(shared_state)]
    core: EngineCore = EngineCore(steppers, shared_state, profiler, send, placement.share_cores)
    return core, info


def _shorten_spinning() -> None:
    """Make OpenMP's idle threads sleep sooner. It reads its variables when PyTorch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _SHORT_SPIN.items():
            os.environ.setdefault(name, value)


def _receive(connection: socket.socket, inbox: Inbox, exit_process: Callable[[int], None] | None) -> None:
    """Move messages from the socket to the inbox, so that the client's writes never wait for a step."""
    try:
        with suppress(OSError), connection.makefile("rb") as stream:
            while messages := read_frame(stream):
                for message in messages:
                    inbox.put(message)
    finally:
        inbox.put(None)
        if exit_process:
            exit_process(0)  # At once, even in the middle of a download: it must not outlive its parent.


def _main() -> None:
    end_with_parent()
    socket_descriptor, state_descriptor, rendezvous_descriptor, log_level = map(int, sys.argv[1:])
    log_to_stderr(log_level)
    _shorten_spinning()
    # The settings may not have been sent yet. If this fails, it fails again when there is someone to tell.
    with collecting_rarely(), suppress(Exception):
        importlib.import_module("stapes.engine.startup.loader")
    connection = socket.socket(fileno=socket_descriptor)
    with connection.makefile("rb", buffering=0) as unbuffered:
        line = unbuffered.readline()
    if line:
        settings = EngineSettings.from_json(line.decode())
        serve(connection, SharedState(state_descriptor), settings, os._exit, rendezvous_descriptor)


if __name__ == "__main__":
    _main()
