"""POST /start_profile and /stop_profile."""

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from stapes.engine.messages import ProfileRequest, profile_start
from stapes.errors import InvalidRequestError
from stapes.server.protocol.body import Body
from stapes.server.state import Service


def profiling_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def ask(request: ProfileRequest) -> Response:
        if not service.can_profile:
            raise HTTPException(404, "profiling needs a server that was started with --profiler-config")
        try:
            await service.transcriber.engine.run_errand(request)
        except InvalidRequestError as error:
            raise HTTPException(409, str(error)) from None
        return Response()

    @router.post("/start_profile")
    async def start(request: Request) -> Response:
        body = await Body.of(request, service.limits)
        asked = profile_start(*map(body.take, ("profile_prefix", "delay_iterations", "max_iterations")))
        body.finish()
        return await ask(asked)

    @router.post("/stop_profile")
    async def stop() -> Response:
        return await ask(ProfileRequest(start=False))

    return router
