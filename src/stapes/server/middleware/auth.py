"""API keys."""

import hmac
from collections.abc import Collection, Sequence
from urllib.parse import unquote

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Receive, Scope, Send

from stapes.server.protocol.errors import UnauthorizedResponse
from stapes.server.request_context import OWNER_KEY, owner_for

# A browser cannot set a WebSocket's headers, so OpenAI has it offer the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."


def _route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class AuthenticationMiddleware:
    """Refuses every request and WebSocket without a key, except a GET or HEAD of one of `open_paths`."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str] = ()) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope.get("method") in ("GET", "HEAD") and _route_path(scope) in self._open_paths
        if is_open or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send(
                {"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION, "reason": "Unauthorized"}
            )
        else:
            body = UnauthorizedResponse(error="Unauthorized")
            await JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        for offered in scope.get("subprotocols", ()):
            if offered.startswith(_KEY_PROTOCOL):
                scheme, token = "bearer", unquote(offered.removeprefix(_KEY_PROTOCOL), "latin-1")
        given = token.strip().encode("latin-1")
        # Every key is compared, each in constant time, so that the timing tells nothing about them.
        matches = [hmac.compare_digest(given, key) for key in self._keys]
        scope[OWNER_KEY] = owner_for(given)
        return scheme.lower() == "bearer" and any(matches)
