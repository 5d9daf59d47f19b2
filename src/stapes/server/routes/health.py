"""GET /health, /version, /metrics and /openapi.json.

These routes need no key. They ignore the query string, since monitors add tags to it.
"""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stapes.server import openapi
from stapes.server.protocol.models import VersionResponse
from stapes.server.responses import json_response
from stapes.server.state import state_of
from stapes.utils.version import __version__

router = APIRouter(tags=["Server"])

_HEALTH_OPERATION = openapi.operation(
    "The server can take requests. The body is empty.",
    responses={503: openapi.response("The engine is being replaced, or has stopped. The body is empty.")},
)


@router.get("/health", openapi_extra=_HEALTH_OPERATION)
@router.head("/health", openapi_extra=_HEALTH_OPERATION, name="health_head")
async def health(request: Request) -> Response:
    """Tells whether the default model's engine is running."""
    is_healthy = state_of(request).registry.default.engine.healthy
    return Response(status_code=200 if is_healthy else 503)


@router.get(
    "/version",
    openapi_extra=openapi.operation("The version and the settings.", openapi.json_content(VersionResponse)),
)
async def version(request: Request) -> Response:
    """Gives the version of Stapes, and how its engine runs."""
    return json_response({"version": __version__, **asdict(state_of(request).registry.default.engine.info)})


@router.get(
    "/metrics",
    openapi_extra=openapi.operation("Prometheus's text format.", openapi.text_content("text/plain")),
)
async def metrics(request: Request) -> Response:
    """Gives the metrics, under vLLM's names where it has the same one."""
    return Response(generate_latest(request.app.state.collectors), media_type=CONTENT_TYPE_LATEST)


# FastAPI runs a plain function on a thread. The first call builds the document, which takes a moment.
@router.get(
    "/openapi.json",
    openapi_extra=openapi.operation("This document.", {"application/json": {"schema": {"type": "object"}}}),
)
def openapi_document(request: Request) -> Response:
    """Describes every HTTP route."""
    document = request.app.openapi()
    if root_path := request.scope.get("root_path", "").rstrip("/"):
        document = document | {"servers": [{"url": root_path}]}
    return json_response(document)
