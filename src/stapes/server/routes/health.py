"""GET /health, /version and /metrics. They ignore the query string, since monitors add tags to it."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stapes import __version__
from stapes.server.state import state_of

router = APIRouter()


@router.get("/health")
@router.head("/health")
async def health(request: Request) -> Response:
    is_healthy = all(model.engine.healthy for model in state_of(request).registry)
    return Response(status_code=200 if is_healthy else 503)


@router.get("/version")
async def version(request: Request) -> dict[str, Any]:
    return {"version": __version__, **asdict(state_of(request).registry.default.engine.info)}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.collectors), media_type=CONTENT_TYPE_LATEST)
