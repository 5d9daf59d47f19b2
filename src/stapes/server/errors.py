"""Turning exceptions into statuses and error bodies."""

import json
import logging
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stapes.errors import InvalidRequestError, StapesError, UnavailableError
from stapes.server.protocol.errors import ErrorResponse
from stapes.server.request_context import request_id

log = logging.getLogger(__name__)

# A shorter wait would have refused clients add to the overload; a longer one would leave the engine idle.
_RETRY_AFTER_SECONDS = 2


class UnknownModelError(StapesError):
    """The request names a model that is not served."""


class NoRoomError(StapesError):
    """A new job would pass a limit on jobs, or fill the disk."""


def error_body(error: Exception) -> ErrorResponse:
    """Describes an error for the client. If it is the server's fault, it is logged too."""
    message, param = str(error), None
    match error:
        case InvalidRequestError():
            status, kind, param = 400, "BadRequestError", error.param
        case ClientDisconnect():
            status, kind, message = 400, "BadRequestError", "the client left before its upload was complete"
        case MemoryError():
            return error_body(UnavailableError("the server is out of memory"))
        case UnknownModelError():
            status, kind, param = 404, "NotFoundError", "model"
        case HTTPException():
            status, kind, message = error.status_code, HTTPStatus(error.status_code).phrase, error.detail
        case NoRoomError():
            status, kind = 507, "Insufficient Storage"
        case UnavailableError():
            status, kind = 503, "Service Unavailable"
        case StapesError():
            log.error("Request %s failed: %s", request_id.get(), error)
            status, kind = 500, "InternalServerError"
        case _:
            log.error("Request %s failed unexpectedly", request_id.get(), exc_info=error)
            status, kind, message = 500, "InternalServerError", "an unexpected error; the server's log has it"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Response:
    """Returns the error as an HTTP reply. A 503 says when to try again."""
    body = error_body(error)
    status = body["error"]["code"]
    if isinstance(error, HTTPException):
        headers = error.headers
    else:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if status == 503 else None
    # As ASCII, since a message may quote text that is not valid Unicode.
    return Response(json.dumps(body), status, headers, "application/json")


async def refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Answers a request, or a WebSocket's handshake, that is not to reach its route."""
    if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
        # The ASGI server cannot give a handshake a reply of ours, so the client gets a bare 403.
        await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION})
    else:
        await error_response(error)(scope, receive, send)


class UnexpectedErrorMiddleware:
    """Answers 500 for an exception that nothing has handled.

    Starlette's own handler lies outside all middleware, so its reply would have no id and no CORS headers.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception as error:
            if has_started:
                raise
            await refuse(error, scope, receive, send)


def add_error_handlers(app: FastAPI) -> None:
    """Answers the errors that routes raise on purpose, in place of FastAPI's own handlers."""

    async def respond(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (StapesError, HTTPException, ClientDisconnect, MemoryError):
        app.add_exception_handler(kind, respond)
