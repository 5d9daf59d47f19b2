"""The ASGI application: its middleware, in order, and its routes."""

from functools import cache, partial

from fastapi import FastAPI, Response
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from stapes.config.server import ServerOptions
from stapes.config.validation import Schema
from stapes.generation.params import GenerationFields
from stapes.server.errors import UnexpectedErrorMiddleware, add_error_handlers
from stapes.server.metrics import make_collectors
from stapes.server.middleware.admission import AdmissionMiddleware
from stapes.server.middleware.auth import AuthenticationMiddleware
from stapes.server.middleware.origins import OriginMiddleware
from stapes.server.middleware.request_id import RequestIdMiddleware
from stapes.server.openapi import build_document
from stapes.server.protocol.completions import ChatCompletionRequest, CompletionRequest
from stapes.server.protocol.funasr import AsrRequest
from stapes.server.protocol.realtime import SessionUpdate
from stapes.server.protocol.transcription_replies import WARNINGS_HEADER
from stapes.server.protocol.transcriptions import TranscriptionRequest
from stapes.server.request_context import owner_for
from stapes.server.routes import (
    completions,
    dictation,
    funasr,
    health,
    job_audio,
    job_paragraphs,
    jobs,
    models,
    page,
    profiling,
    realtime,
    transcriptions,
)
from stapes.server.state import ServerState
from stapes.speech.live.options import LiveFields

# Probes and browsers cannot send a key, and as in vLLM the API's description needs none. Every other route
# needs one, so a new route is guarded from the start. A player shows a ticket in place of the key.
_PATHS_WITHOUT_KEY = (
    "/health",
    "/version",
    "/metrics",
    "/openapi.json",
    job_audio.UPLOAD_PATH,
    *page.PAGE_FILES,
)
# Pydantic builds these when they are first used. A server builds them at its start, so that no request waits.
_REQUEST_SCHEMAS: tuple[type[Schema], ...] = (
    TranscriptionRequest,
    AsrRequest,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationFields,
    SessionUpdate,
    LiveFields,
)
_ROUTES = (
    *(transcriptions, jobs, job_paragraphs, job_audio, completions, realtime, dictation, funasr),
    *(models, health, profiling, page),
)


def create_app(state: ServerState, options: ServerOptions) -> FastAPI:
    """Builds the application. It starts nothing, and takes its limits from `state`."""
    for schema in _REQUEST_SCHEMAS:
        schema.model_rebuild()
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
                expose_headers=["Retry-After", "X-Request-Id", WARNINGS_HEADER],
            )
        )
    middleware.append(Middleware(UnexpectedErrorMiddleware))
    if options.keys:
        middleware.append(Middleware(AuthenticationMiddleware, options.keys, _PATHS_WITHOUT_KEY))
    middleware.append(Middleware(AdmissionMiddleware, state.budget))

    app = FastAPI(
        middleware=middleware,
        openapi_url=None,  # Ours is a route like the others. FastAPI's pages would load outside scripts.
        default_response_class=Response,  # Routes encode their own replies, and name their own media types.
        generate_unique_id_function=lambda route: route.name,
    )
    open_paths = _PATHS_WITHOUT_KEY if options.keys else None
    app.openapi = cache(partial(build_document, app, open_paths))  # type: ignore[method-assign]
    app.state.server, app.state.collectors = state, collectors
    app.state.owners = {owner_for(key.encode()) for key in options.keys} or {""}
    add_error_handlers(app)
    for routes in _ROUTES:
        app.include_router(routes.router)
    return app
