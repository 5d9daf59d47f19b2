"""POST /start_profile and /stop_profile."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Depends, Request, Response
from starlette.exceptions import HTTPException

from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import ProfileRequest
from stapes.errors import InvalidRequestError
from stapes.server import openapi
from stapes.server.json_body import read_json_object
from stapes.server.protocol.errors import ErrorResponse
from stapes.server.protocol.profiling import StartProfileRequest
from stapes.server.query import refuse_query
from stapes.server.state import state_of

router = APIRouter(tags=["Profiling"], dependencies=[Depends(refuse_query)])

_ERRORS = {
    404: openapi.response("The server has no --profiler-config.", openapi.json_content(ErrorResponse)),
    409: openapi.response("The profiler's state does not allow this.", openapi.json_content(ErrorResponse)),
}


@router.post(
    "/start_profile",
    openapi_extra=openapi.operation(
        "The profiler has started. The body is empty.",
        body=openapi.json_content(StartProfileRequest),
        body_required=False,
        errors=(400, 408, 503),
        responses=_ERRORS,
    ),
)
async def start_profile(request: Request) -> Response:
    """Starts PyTorch's profiler in the engine."""
    fields, _ = await read_json_object(request, state_of(request).limits)
    body = StartProfileRequest.parse(fields)
    with _profiled_engine(request) as engine:
        await engine.start_profile(
            ProfileRequest(True, body.profile_prefix, body.delay_iterations, body.max_iterations)
        )
    return Response()


@router.post(
    "/stop_profile",
    openapi_extra=openapi.operation(
        "The files have been written. The body is empty.", errors=(400, 503), responses=_ERRORS
    ),
)
async def stop_profile(request: Request) -> Response:
    """Stops the profiler, which writes a trace and a summary for each rank."""
    with _profiled_engine(request) as engine:
        await engine.stop_profile()
    return Response()


@contextmanager
def _profiled_engine(request: Request) -> Iterator[AsyncEngine]:
    """Gives the engine, and turns a refusal by its profiler into a 409."""
    model = state_of(request).registry.default
    if not model.can_profile:
        raise HTTPException(404, "profiling needs a server that was started with --profiler-config")
    try:
        yield model.engine
    except InvalidRequestError as error:
        raise HTTPException(409, str(error)) from None
