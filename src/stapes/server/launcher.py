"""Starting the server's three kinds of process, and ending them."""

import asyncio
import logging
import signal
import socket
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

from stapes.config.engine import EngineSettings
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import StartupError
from stapes.models.interfaces import Family
from stapes.models.registry import open_model

log = logging.getLogger(__name__)


# While threads are busy, the event loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.0005


def run_server(settings: EngineSettings, options: ServerOptions) -> None:
    # uvicorn lets running requests finish and then raises the signal again, which must not cut short our
    # own clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with bind(options.host, options.port) as listener:
        settings, family = open_model(settings)
        engine = AsyncEngine(settings, options.limits.step_timeout)
        try:
            asyncio.run(_serve(listener, engine, family, settings, options))
        except KeyboardInterrupt:
            log.info("Stopped")
        finally:
            engine.wait()


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before the model loads. Connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


async def _serve(
    listener: socket.socket,
    engine: AsyncEngine,
    family: Family,
    settings: EngineSettings,
    options: ServerOptions,
) -> None:
    # Imported here, while the engine's process is already loading.
    from stapes.server.metrics import log_throughput
    from stapes.server.state import open_service
    from stapes.server.web import WebServer, within_room

    async with AsyncExitStack() as stack:
        options = replace(options, limits=within_room(options.limits))
        service = await stack.enter_async_context(open_service(engine, family, settings, options))
        server = WebServer(service, options)
        await engine.start()

        host, port = listener.getsockname()[:2]
        try:
            listener.listen(server.config.backlog)
        except OSError as error:  # Another server has taken the port meanwhile.
            raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        log.info("Ready at %s", options.url(host, port))
        if not settings.disable_log_stats:
            stack.callback(asyncio.create_task(log_throughput(service, options.log_interval)).cancel)
        await server.serve([listener])
