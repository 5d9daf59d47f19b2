"""The document at /openapi.json.

Routes read and validate their bodies themselves, so FastAPI cannot see their schemas. Each route names them
with `operation`, and `build_document` adds their definitions when the document is first asked for.
"""

from collections.abc import Collection, Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from stapes.server.protocol.errors import ErrorResponse, UnauthorizedResponse
from stapes.utils.version import __version__

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_QUERY = "x-query"  # names the schema of an operation's query string, until the document is built
_DESCRIPTION = """\
An OpenAI-compatible server for speech models. A field that is not listed is refused by name, never ignored.
Every reply has an `X-Request-Id` header.

OpenAPI cannot describe the WebSockets for live audio: `/v1/realtime` speaks OpenAI's and vLLM's realtime
protocols, and `/ws` speaks FunASR's."""
_ERRORS = {
    400: "A field is unknown, out of range or at odds with another, or the input is unreadable or too large.",
    403: "The `Origin` or the `Host` is not allowed.",
    404: "The model is not served here.",
    408: "The upload stalled.",
    500: "The server failed on this request. Others go on.",
    503: "The server is overloaded or shutting down. Try again after `Retry-After` seconds.",
}
# What any request with a body can meet.
POST_ERRORS = (400, 404, 408, 503)

# Every type that `schema_of` has referred to, by name. The routes fill it as they are imported.
_schemas: dict[str, type] = {}


def schema_of(*types: type) -> Json:
    """Returns a reference to a pydantic model or a TypedDict, or to any one of several."""
    _schemas.update({each.__name__: each for each in types})
    references = [{"$ref": _REFERENCE.format(model=each.__name__)} for each in types]
    return references[0] if len(references) == 1 else {"anyOf": references}


def json_content(*types: type) -> Json:
    return {"application/json": {"schema": schema_of(*types)}}


def form_content(*forms: type) -> Json:
    return {"multipart/form-data": {"schema": schema_of(*forms)}}


def text_content(*media_types: str) -> Json:
    return {media_type: {"schema": {"type": "string"}} for media_type in media_types}


def event_content(*types: type) -> Json:
    """Describes a stream by the JSON in one event, as OpenAI's own document does."""
    description = "Each event is a `data:` line with one of these. The last is `data: [DONE]`."
    return {"text/event-stream": {"schema": {"description": description, **schema_of(*types, ErrorResponse)}}}


def operation(
    reply: str,
    content: Json | None = None,
    *,
    headers: Mapping[str, str] | None = None,
    body: Json | None = None,
    body_required: bool = True,
    query: type[BaseModel] | None = None,
    errors: tuple[int, ...] = (),
    responses: Mapping[int, Json] | None = None,
) -> Json:
    """Returns the `openapi_extra` of a route.

    `reply`, `content` and `headers` describe its 200. `errors` are its statuses with the usual meaning,
    besides 403 and 500, which any route can give. `responses` are statuses with a meaning of their own.
    """
    described = {200: response(reply, content, headers)}
    for status in (*errors, 403, 500):
        retry = {"Retry-After": "seconds to wait"} if status == 503 else None
        described[status] = response(_ERRORS[status], json_content(ErrorResponse), retry)
    described.update(responses or {})
    extra: Json = {"responses": {str(status): described[status] for status in sorted(described)}}
    if body:
        extra["requestBody"] = {"required": body_required, "content": body}
    if query:
        extra[_QUERY] = query.__name__
        schema_of(query)
    return extra


def response(description: str, content: Json | None = None, headers: Mapping[str, str] | None = None) -> Json:
    """Describes the reply for one status. `headers` has the description of each header, by name."""
    described: Json = {"description": description}
    if content:
        described["content"] = content
    if headers:
        described["headers"] = {
            name: {"description": text, "schema": {"type": "string"}} for name, text in headers.items()
        }
    return described


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # A title would only repeat the field's name.


_UNAUTHORIZED = response("The API key is missing or wrong.", json_content(UnauthorizedResponse))


def build_document(app: FastAPI, open_paths: Collection[str] | None) -> Json:
    """Describes the application. `open_paths` need no key; it is None on a server without keys."""
    document = get_openapi(title="Stapes", version=__version__, description=_DESCRIPTION, routes=app.routes)
    _, definitions = TypeAdapter.json_schemas(
        [(name, "validation", TypeAdapter(each)) for name, each in _schemas.items()],
        ref_template=_REFERENCE,
        schema_generator=_SchemaGenerator,
    )
    document["components"] = {"schemas": definitions["$defs"]}
    if open_paths is not None:
        document["components"]["securitySchemes"] = {"ApiKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for described in operations.values():
            # FastAPI lists its own validation error for a path parameter, but ours take any text.
            described["responses"].pop("422", None)
            if query := described.pop(_QUERY, None):
                for name, schema in definitions["$defs"].pop(query)["properties"].items():
                    described.setdefault("parameters", []).append(
                        {"name": name, "in": "query", "schema": schema}
                    )
            if open_paths is not None and path not in open_paths:
                described["security"] = [{"ApiKey": []}]
                described["responses"]["401"] = _UNAUTHORIZED
    return document
