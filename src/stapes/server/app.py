"""The application, and the routes that describe the server."""

import time
from typing import Any

import msgspec
from fastapi import FastAPI, Response

from stapes import __version__
from stapes.server.errors import handle_errors
from stapes.server.service import Service
from stapes.server.transcriptions import transcription_routes


def create_app(service: Service) -> FastAPI:
    # FastAPI's own pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None)
    handle_errors(app)
    app.include_router(transcription_routes(service))
    engine = service.transcriber.engine
    created = int(time.time())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response(status_code=200 if engine.healthy else 503)

    @app.get("/version")
    async def version() -> dict[str, Any]:
        return {"version": __version__, **msgspec.structs.asdict(engine.info)}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card: dict[str, Any] = {
            "object": "model",
            "created": created,
            "owned_by": "stapes",
            "root": service.model,
            "parent": None,
            "max_model_len": engine.info.max_model_len,
            "permission": [],
        }
        return {"object": "list", "data": [{"id": name, **card} for name in service.names]}

    return app
