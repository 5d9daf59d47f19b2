"""POST /start_profile and /stop_profile."""

from fastapi import APIRouter, Depends, Request, Response
from starlette.exceptions import HTTPException

from stapes.config.profiler_args import ProfileStartFields
from stapes.engine.messages import ProfileRequest
from stapes.errors import InvalidRequestError
from stapes.server.protocol.body import Body
from stapes.server.query import refuse_query
from stapes.server.registry import ServedModel
from stapes.server.state import state_of

router = APIRouter(dependencies=[Depends(refuse_query)])


@router.post("/start_profile")
async def start_profile(request: Request) -> Response:
    body = await Body.of(request, state_of(request).limits)
    start = ProfileStartFields.parse({name: body.take(name) for name in ProfileStartFields.model_fields})
    asked = ProfileRequest(True, start.profile_prefix, start.delay_iterations, start.max_iterations)
    body.finish()
    return await _send_to_profiler(state_of(request).registry.default, asked)


@router.post("/stop_profile")
async def stop_profile(request: Request) -> Response:
    return await _send_to_profiler(state_of(request).registry.default, ProfileRequest(start=False))


async def _send_to_profiler(model: ServedModel, message: ProfileRequest) -> Response:
    if not model.can_profile:
        raise HTTPException(404, "profiling needs a server that was started with --profiler-config")
    try:
        await (model.engine.start_profile(message) if message.start else model.engine.stop_profile())
    except InvalidRequestError as error:
        raise HTTPException(409, str(error)) from None
    return Response()
