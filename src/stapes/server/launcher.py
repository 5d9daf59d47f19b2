"""Starting the web process, the engine and the audio decoders, and ending them.

FastAPI and uvicorn are imported inside the functions, so that the engine's process loads in the meantime.
"""

import asyncio
import errno
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import StartupError, UnavailableError
from stapes.models.interfaces import Family
from stapes.models.registry import open_model

if TYPE_CHECKING:
    import uvicorn

    from stapes.server.state import ServerState

log = logging.getLogger(__name__)

# While threads are busy, the event loop waits this long for the interpreter lock after each system call.
# Python's default is ten times as long.
_SWITCH_INTERVAL_SECONDS = 0.0005
# A request holds its socket, its upload and its decoded audio.
_DESCRIPTORS_PER_CONNECTION = 3
# For the process's own files, and its sockets to the engine and the audio decoders.
_SPARE_DESCRIPTORS = 128
# What to ask for where the system allows more. It is ten times what the default queue needs.
_MAX_DESCRIPTORS = 1 << 16
# Requests may fill this part of the connections. The rest are for health checks and refusals.
_REQUESTS_PER_CONNECTION = 0.75
# After the shutdown timeout, for telling clients that their requests were aborted.
_ABORT_NOTICE_SECONDS = 2


def run_server(settings: EngineSettings, options: ServerOptions) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    # uvicorn lets running requests finish and then raises the signal again, which must not cut short our
    # own clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    with ExitStack() as stack:
        listener = stack.enter_context(bind(options.host, options.port))
        wyoming = None
        if options.wyoming_port is not None:
            wyoming = stack.enter_context(bind(options.host, options.wyoming_port, "--wyoming-port"))
        settings, family = open_model(settings)
        engine = AsyncEngine(settings, options.limits.step_timeout)
        try:
            asyncio.run(_serve(listener, wyoming, engine, family, settings, options))
        except KeyboardInterrupt:
            log.info("Stopped")
        finally:
            engine.wait()


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Claims the port before the model loads. Connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, flag, error) from None
    return listener


def _cannot_listen(host: str, port: int, flag: str, error: OSError) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        remedy = f"stop the program that has it, or choose another with {flag}"
    elif error.errno == errno.EACCES:
        remedy = f"give {flag} a number from 1024 up"
    else:
        remedy = "give --host an address of this machine, or 0.0.0.0 for all of them"
    return StartupError(f"cannot listen on {host}:{port}: {error.strerror}; {remedy}")


async def _serve(
    listener: socket.socket,
    wyoming: socket.socket | None,
    engine: AsyncEngine,
    family: Family,
    settings: EngineSettings,
    options: ServerOptions,
) -> None:
    from stapes.server.metrics import log_throughput
    from stapes.server.state import open_state, running_jobs

    async with AsyncExitStack() as stack:
        options = replace(options, limits=_fit_to_open_files(options.limits))
        state = await stack.enter_async_context(open_state(engine, family, settings, options))
        server = make_http_server(state, options)
        await engine.start()

        for each in filter(None, [listener, wyoming]):
            host, port = each.getsockname()[:2]
            try:
                each.listen(server.config.backlog)
            except OSError as error:  # Another server has taken the port meanwhile.
                flag = "--port" if each is listener else "--wyoming-port"
                raise _cannot_listen(host, port, flag, error) from None
        await stack.enter_async_context(running_jobs(state, options))
        if wyoming:
            from stapes.server.routes.wyoming import serving_wyoming

            await stack.enter_async_context(serving_wyoming(wyoming, state))
            level = logging.WARNING if options.keys else logging.INFO
            log.log(level, "Wyoming, which has no keys, is at %s:%d", *wyoming.getsockname()[:2])
        log.info("Ready at %s", options.url(*listener.getsockname()[:2]))
        if not settings.disable_log_stats:
            stats_task = asyncio.create_task(log_throughput(state.registry.default, options.log_interval))
            stack.callback(stats_task.cancel)
        await server.serve([listener])


def make_http_server(state: "ServerState", options: ServerOptions) -> "uvicorn.Server":
    """Returns uvicorn around the application, with our limits on its connections and on its shutdown."""
    import uvicorn

    from stapes.server.app import create_app
    from stapes.server.realtime.connection import MAX_FRAME_BYTES
    from stapes.server.uvicorn_compat import DrainingServer, is_worth_logging, limited_protocol

    limits = state.limits
    # uvicorn's annotations ask for whole seconds, but it takes any.
    untyped: dict[str, Any] = {
        "timeout_keep_alive": limits.stall_timeout,
        "timeout_graceful_shutdown": limits.shutdown_timeout + _ABORT_NOTICE_SECONDS,
        **options.tls,
    }
    config = uvicorn.Config(
        create_app(state, options),
        http=limited_protocol(limits.stall_timeout, _max_connections()),
        root_path=options.root_path,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=MAX_FRAME_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A pong may be queued behind audio that the server has not read yet.
        **untyped,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"the TLS certificate, key or ciphers cannot be used: {error}") from None
    logging.getLogger("uvicorn.error").addFilter(is_worth_logging)
    logging.getLogger("uvicorn.error").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It quotes broken uploads.
    return DrainingServer(config, partial(_drain, state))


@asynccontextmanager
async def _drain(state: "ServerState") -> AsyncIterator[Callable[[], bool]]:
    """Asks the live sessions to finish, and aborts whatever still runs after the shutdown timeout."""
    deadline = asyncio.create_task(_abort_after_timeout(state))
    state.sessions.closing.set()
    try:
        if state.jobs:
            await state.jobs.stop()
        yield lambda: state.sessions.is_empty or deadline.done()
    finally:
        deadline.cancel()


async def _abort_after_timeout(state: "ServerState") -> None:
    limits = state.limits
    await asyncio.sleep(limits.shutdown_timeout)
    reason = limits.describe("shutdown_timeout", "the server is shutting down, and has waited {} seconds")
    await asyncio.gather(state.registry.close(UnavailableError(reason)), state.decoders.close())
    await asyncio.sleep(_ABORT_NOTICE_SECONDS)


def _max_connections() -> int:
    """Raises this process's limit on open files as far as it goes, and returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        soft = max(soft, wanted)
    # At least one for a request and one for a health check.
    return max((soft - _SPARE_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION, 2)


def _fit_to_open_files(limits: RequestLimits) -> RequestLimits:
    """Shortens the queue of requests if the limit on open files could not hold it."""
    max_requests = int(_max_connections() * _REQUESTS_PER_CONNECTION)
    if limits.max_num_queued_reqs <= max_requests:
        return limits
    log.info("The limit on open files leaves room for %d requests at once", max_requests)
    return replace(limits, max_num_queued_reqs=max_requests)
