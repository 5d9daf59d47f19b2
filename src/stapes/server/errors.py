"""Errors in the shape that OpenAI's and vLLM's clients read."""

import json
import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stapes.errors import InvalidRequestError, StapesError, UnavailableError
from stapes.server.request_ids import request_id

log = logging.getLogger(__name__)

_RETRY_SECONDS = "2"


class UnknownModelError(StapesError):
    pass


def error_body(error: Exception) -> dict[str, Any]:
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
    body = error_body(error)
    headers = {"Retry-After": _RETRY_SECONDS} if body["error"]["code"] == 503 else None
    # As ASCII, since a message may quote text that is not valid Unicode.
    return Response(
        json.dumps(body), body["error"]["code"], getattr(error, "headers", headers), "application/json"
    )


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (StapesError, HTTPException, ClientDisconnect, MemoryError, Exception):
        app.add_exception_handler(kind, respond)
