"""A live session on a WebSocket, for any protocol."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect

from stapes.config.limits import Budget
from stapes.server.errors import error_body
from stapes.server.protocol.errors import ErrorInfo
from stapes.server.realtime.connection import LiveConnection
from stapes.server.realtime.session_limit import SessionLimit
from stapes.server.registry import ModelRegistry

# The options that a session's address may hold. They are all text, and so need no parsing.
QUERY_OPTIONS = ("model", "language", "languages", "prompt", "hotwords", "replacements")
# By the HTTP status of the error that ends a session.
_CLOSE_CODES = {
    400: status.WS_1008_POLICY_VIOLATION,
    404: status.WS_1008_POLICY_VIOLATION,
    503: status.WS_1013_TRY_AGAIN_LATER,
}


class WebSocketConnection(LiveConnection[str | bytes]):
    subprotocols: tuple[str, ...] = ()

    def __init__(
        self, socket: WebSocket, registry: ModelRegistry, budget: Budget, sessions: SessionLimit
    ) -> None:
        super().__init__(registry, budget, sessions)
        self.socket = socket

    @abstractmethod
    def error_frame(self, error: Exception, info: ErrorInfo) -> Mapping[str, object]:
        """Writes an error in the protocol's shape."""

    async def run(self) -> None:
        """Accepts the WebSocket, and serves it until either side ends the session."""
        offered = self.socket.scope.get("subprotocols", ())
        await self.socket.accept(next((name for name in self.subprotocols if name in offered), None))
        try:
            await self.serve()
        except WebSocketDisconnect:
            pass
        except Exception as error:
            with suppress(WebSocketDisconnect):
                http_status = await self._send_error(error)
                if self.sessions.closing.is_set():
                    await self.socket.close(status.WS_1012_SERVICE_RESTART)
                else:
                    await self.socket.close(_CLOSE_CODES.get(http_status, status.WS_1011_INTERNAL_ERROR))

    async def receive(self) -> str | bytes:
        if (message := await self.socket.receive())["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        frame: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        return frame

    async def send(self, frame: Mapping[str, object]) -> None:
        await self.socket.send_text(msgspec.json.encode(frame).decode())

    async def on_refusal(self, error: Exception) -> None:
        await self._send_error(error)

    async def _send_error(self, error: Exception) -> int:
        """Sends an error's frame, and returns the HTTP status that it would have had."""
        info = error_body(error)["error"]
        # A message may quote text that is not valid Unicode.
        info["message"] = info["message"].encode(errors="replace").decode()
        await self.send(self.error_frame(error, info))
        return info["code"]
