"""Errors in the shape that OpenAI's and vLLM's clients read."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stapes.errors import InvalidRequestError, StapesError

log = logging.getLogger(__name__)


class UnknownModelError(StapesError):
    pass


def error_body(error: Exception) -> dict[str, Any]:
    message, param = str(error), None
    match error:
        case InvalidRequestError():
            status, kind, param = 400, "BadRequestError", error.param
        case ClientDisconnect():
            status, kind, message = 400, "BadRequestError", "the client left before its upload was complete"
        case UnknownModelError():
            status, kind, param = 404, "NotFoundError", "model"
        case HTTPException():
            status, kind, message = error.status_code, HTTPStatus(error.status_code).phrase, error.detail
        case StapesError():
            status, kind = 500, "InternalServerError"
        case _:
            log.error("A request failed unexpectedly", exc_info=error)
            status, kind, message = 500, "InternalServerError", "an unexpected error; the server's log has it"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> JSONResponse:
    body = error_body(error)
    return JSONResponse(body, body["error"]["code"], getattr(error, "headers", None))


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return error_response(error)

    for kind in (StapesError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
