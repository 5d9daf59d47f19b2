"""uvicorn, with our limits on its connections and on its shutdown."""

import asyncio
import logging
import socket
from dataclasses import replace
from typing import Any

import uvicorn

from stapes.config.limits import RequestLimits
from stapes.config.server import ServerOptions
from stapes.errors import StartupError, UnavailableError
from stapes.server.app import create_app
from stapes.server.connections import connection_room, watched_protocol
from stapes.server.realtime.connection import MOST_FRAME_BYTES
from stapes.server.state import Service

log = logging.getLogger(__name__)

# The rest of the connections are for health checks and refusals.
_REQUESTS_PER_CONNECTION = 0.75
# For telling clients that their requests were given up.
_FAREWELL_SECONDS = 2


def within_room(limits: RequestLimits) -> RequestLimits:
    most = int(connection_room() * _REQUESTS_PER_CONNECTION)
    if limits.max_num_queued_reqs <= most:
        return limits
    log.info("The limit on open files leaves room for %d requests at once", most)
    return replace(limits, max_num_queued_reqs=most)


class WebServer(uvicorn.Server):
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service = service
        limits = service.limits
        # uvicorn's annotations ask for whole seconds, but it takes any.
        given: dict[str, Any] = {
            "timeout_keep_alive": limits.stall_timeout,
            "timeout_graceful_shutdown": limits.shutdown_timeout + _FAREWELL_SECONDS,
            **options.tls,
        }
        config = uvicorn.Config(
            create_app(service, options),
            http=watched_protocol(limits.stall_timeout, connection_room()),
            root_path=options.root_path,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=MOST_FRAME_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # An answer may lie behind audio that waits its turn.
            **given,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(f"the TLS certificate, key or ciphers cannot be used: {error}") from None
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        logging.getLogger("uvicorn.error").setLevel(logging.INFO)
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It quotes broken uploads.
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self.servers:
            listener.close()
        lobby, deadline = self._service.lobby, asyncio.create_task(self._give_up_later())
        try:
            lobby.closing.set()
            while not (lobby.is_empty or self.force_exit or deadline.done()):
                await asyncio.sleep(0.05)
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _give_up_later(self) -> None:
        limits = self._service.limits
        await asyncio.sleep(limits.shutdown_timeout)
        reason = limits.describe("shutdown_timeout", "the server is shutting down, and has waited {} seconds")
        await asyncio.gather(
            self._service.transcriber.engine.close(UnavailableError(reason)), self._service.decoders.close()
        )
        await asyncio.sleep(_FAREWELL_SECONDS)


def _is_news(record: logging.LogRecord) -> bool:
    """Of uvicorn's messages: why a shutdown is waiting, and faults other than requests that it cut off."""
    if record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError):
        return False
    # uvicorn says this of each WebSocket that is refused with a reason, so a foreign page could fill the log.
    if "without completing handshake" in str(record.msg):
        return False
    return record.levelno > logging.WARNING or str(record.msg).startswith("Waiting for")
