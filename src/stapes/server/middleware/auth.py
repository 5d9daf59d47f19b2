"""Access keys. Every route needs one unless it is listed here, so a new route is guarded from the start."""

import hmac
from collections.abc import Sequence
from urllib.parse import unquote

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stapes.server.errors import POLICY_VIOLATION
from stapes.server.routes.page import PAGE_FILES

_OPEN_PATHS = ("/health", "/version", "/metrics", *PAGE_FILES)
# A browser cannot set a WebSocket's headers, so OpenAI has it offer the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope.get("method") in ("GET", "HEAD") and route_path(scope) in _OPEN_PATHS
        if is_open or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": POLICY_VIOLATION, "reason": "Unauthorized"})
        else:
            await JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})(
                scope, receive, send
            )

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        for offered in scope.get("subprotocols", ()):
            if offered.startswith(_KEY_PROTOCOL):
                scheme, token = "bearer", unquote(offered.removeprefix(_KEY_PROTOCOL), "latin-1")
        given = token.strip().encode("latin-1")
        # Against every key, in a time that tells nothing of them.
        return scheme.lower() == "bearer" and sum(hmac.compare_digest(given, key) for key in self._keys) > 0
