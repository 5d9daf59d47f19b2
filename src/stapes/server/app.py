"""The ASGI application: its middleware, in order, and its routes."""

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from stapes.config.server import ServerOptions
from stapes.server.errors import UnexpectedErrorMiddleware, add_error_handlers
from stapes.server.metrics import make_collectors
from stapes.server.middleware.admission import AdmissionMiddleware
from stapes.server.middleware.auth import AuthenticationMiddleware
from stapes.server.middleware.origins import OriginMiddleware
from stapes.server.middleware.request_id import RequestIdMiddleware
from stapes.server.routes import (
    completions,
    funasr,
    health,
    models,
    page,
    profiling,
    realtime,
    transcriptions,
)
from stapes.server.state import ServerState

# Probes and browsers cannot send a key. Every other route needs one, so a new route is guarded at once.
_PATHS_WITHOUT_KEY = ("/health", "/version", "/metrics", *page.PAGE_FILES)


def create_app(state: ServerState, options: ServerOptions) -> FastAPI:
    """Builds the application. It starts nothing, and takes its limits from `state`."""
    collectors = make_collectors(state)
    # The first is the outermost. A browser's preflight has no key, so CORS comes before authentication; a
    # caller without a key must take no place in the queue, so admission comes last.
    middleware = [
        Middleware(RequestIdMiddleware, collectors, options.logs_requests),
        Middleware(OriginMiddleware, options),
    ]
    if cors := options.cors:
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=cors.origins,
                allow_methods=cors.methods,
                allow_headers=cors.headers,
                allow_credentials=cors.credentials,
                expose_headers=["Retry-After", "X-Request-Id", "X-Stapes-Warnings"],
            )
        )
    middleware.append(Middleware(UnexpectedErrorMiddleware))
    if options.keys:
        middleware.append(Middleware(AuthenticationMiddleware, options.keys, _PATHS_WITHOUT_KEY))
    middleware.append(Middleware(AdmissionMiddleware, state.budget))

    # FastAPI's own pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None, middleware=middleware)
    app.state.server, app.state.collectors = state, collectors
    add_error_handlers(app)
    for routes in (transcriptions, completions, realtime, funasr, models, health, profiling, page):
        app.include_router(routes.router)
    return app
