"""The application, and the routes that describe the server."""

import time
from dataclasses import asdict
from typing import Any

from fastapi import Depends, FastAPI, Response
from prometheus_client import CollectorRegistry
from starlette.middleware.cors import CORSMiddleware

from stapes import __version__
from stapes.config.server import ServerOptions
from stapes.server.errors import AnswerUnexpectedErrors, handle_errors
from stapes.server.fields import refuse_query
from stapes.server.metrics import metrics_route
from stapes.server.middleware.admission import Gate
from stapes.server.middleware.auth import RequireKey
from stapes.server.middleware.origins import RefuseForeignPages
from stapes.server.middleware.request_id import Identify
from stapes.server.routes.completions import completion_routes
from stapes.server.routes.live import live_routes
from stapes.server.routes.page import page_routes
from stapes.server.routes.profiling import profiling_routes
from stapes.server.routes.transcriptions import transcription_routes
from stapes.server.state import Service


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    # FastAPI's own pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None)
    handle_errors(app)
    # The last to be added comes first: a browser's preflight has no key, and a stranger takes no place.
    app.add_middleware(Gate, service.budget)
    if options.keys:
        app.add_middleware(RequireKey, options.keys)
    app.add_middleware(AnswerUnexpectedErrors)
    if cors := options.cors:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
            expose_headers=["Retry-After", "X-Request-Id", "X-Stapes-Warnings"],
        )
    app.add_middleware(RefuseForeignPages, options)
    app.add_middleware(Identify, registry := CollectorRegistry(), options.logs_requests)
    app.include_router(metrics_route(service, registry))
    service.lobby.report_to(registry)
    app.include_router(live_routes(service))
    app.include_router(page_routes())
    # The page and the routes for probes have no options, and links and monitors add tags to their addresses.
    no_query = [Depends(refuse_query)]
    app.include_router(profiling_routes(service), dependencies=no_query)
    app.include_router(transcription_routes(service))
    app.include_router(completion_routes(service), dependencies=no_query)
    engine = service.transcriber.engine
    created = int(time.time())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response(status_code=200 if engine.healthy else 503)

    @app.get("/version")
    async def version() -> dict[str, Any]:
        return {"version": __version__, **asdict(engine.info)}

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "stapes",
            "root": service.model,
            "parent": None,
            "max_model_len": engine.info.max_model_len,
            "language": service.language,
            "permission": [],
        }

    @app.get("/v1/models", dependencies=no_query)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in service.names.listed]}

    @app.get("/v1/models/{name:path}", dependencies=no_query)
    async def model(name: str) -> dict[str, Any]:
        service.names.check(name)
        return card(name)

    return app
