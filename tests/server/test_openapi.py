"""/openapi.json describes every HTTP route, and real replies are what it says they are."""

import io
import json
import re
import wave

import numpy as np
import pytest
from fastapi.openapi.models import OpenAPI
from fastapi.routing import APIRoute
from jsonschema import Draft202012Validator

from stapes.audio.recording import SAMPLE_RATE
from stapes.server import routes
from tests.audio.media import tone
from tests.server.chat_parts import audio, user
from tests.server.running import post, serving_in_process, wait_for
from tests.spoken import DOOR, samples_of

TRANSCRIPTIONS = "/v1/audio/transcriptions"
UPLOAD = "/v1/audio/upload"
EVERYTHING = {"include[]": ["logprobs", "srt", "vtt"], "timestamp_granularities[]": ["word", "segment"]}


@pytest.fixture(scope="module")
def document(tiny_server):
    return tiny_server.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def chat_server(saved, tmp_path_factory):
    with serving_in_process(tmp_path_factory.mktemp("openapi"), saved("qwen3-asr")[0]) as server:
        yield server


def operations(document):
    return {(method, path): each for path, item in document["paths"].items() for method, each in item.items()}


def validate(document, schema, value):
    """Also refuses a key that is not described, which the document itself leaves open for later versions."""
    schemas = document["components"]["schemas"]
    closed = {name: {"additionalProperties": False} | each for name, each in schemas.items()}
    Draft202012Validator(schema | {"components": {"schemas": closed}}).validate(value)


def check_reply(document, reply, status=200, path=None):
    """Validates a reply by the schema for its route, status and media type. Returns its JSON values."""
    assert reply.status_code == status, reply.text
    operation = document["paths"][path or reply.url.path][reply.request.method.lower()]
    described = operation["responses"][str(status)]
    if not reply.content:
        assert "content" not in described
        return []
    media_type = reply.headers["content-type"].partition(";")[0]
    if media_type == "text/event-stream":
        *events, last = re.findall("^data: (.*)$", reply.text, re.MULTILINE)
        values = [json.loads(event) for event in events]
        assert last == "[DONE]" and values and not any("error" in value for value in values)
    else:
        values = [reply.json() if media_type == "application/json" else reply.text]
    for value in values:
        validate(
            document, (described["content"].get(media_type) or described["content"]["*/*"])["schema"], value
        )
    return values


def upload(server, route=TRANSCRIPTIONS, file=None, **fields):
    return server.http.post(route, files={"file": file or DOOR.path.read_bytes()}, data=fields)


def test_the_document_is_valid_and_its_references_resolve(document):
    OpenAPI.model_validate(document)
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    # Only a server with a key answers 401.
    assert references == {
        f"#/components/schemas/{name}" for name in schemas.keys() - {"UnauthorizedResponse"}
    }
    ids = [operation["operationId"] for operation in operations(document).values()]
    assert len(set(ids)) == len(ids)


def test_every_http_route_is_described(document):
    routers = [module.router for module in vars(routes).values() if hasattr(module, "router")]
    assert set(operations(document)) == {
        (method.lower(), route.path_format)
        for router in routers
        for route in router.routes
        if isinstance(route, APIRoute)
        for method in route.methods
    }
    without_body = ("/stop_profile", "/v1/audio/jobs/{id}/stop")
    for (method, path), operation in operations(document).items():
        assert operation["description"], path
        assert {"200", "403", "500"} <= operation["responses"].keys(), path
        assert ("requestBody" in operation) == (method == "post" and path not in without_body), path


def test_every_field_of_a_request_has_a_description_and_a_default_that_is_valid(document):
    bodies = json.dumps([operation.get("requestBody") for operation in operations(document).values()])
    names = set(re.findall(r"#/components/schemas/(\w+)", bodies))
    assert len(names) == 13
    for name in names:
        for field, schema in document["components"]["schemas"][name]["properties"].items():
            assert schema["description"], (name, field)
            if "default" in schema:
                validate(document, schema, schema["default"])


def test_the_bounds_of_a_form_are_the_servers_own(server, document):
    bounded = {}
    for name, schema in document["components"]["schemas"]["TranscriptionRequest"]["properties"].items():
        if "maximum" in (number := schema.get("anyOf", [schema])[0]):
            bounded[name] = number["maximum"]
    assert (bounded["temperature"], bounded["beam_size"], bounded["chunking_strategy[threshold]"]) == (
        2,
        16,
        1,
    )
    for name, maximum in bounded.items():
        [body] = check_reply(document, upload(server, **{name: maximum + 1}), 400)
        assert body["error"]["param"] == name
        assert str(maximum) in body["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (TRANSCRIPTIONS, {}),
        *((TRANSCRIPTIONS, {"response_format": name}) for name in ("text", "srt", "vtt")),
        (TRANSCRIPTIONS, {"response_format": "verbose_json", "spk": "true", **EVERYTHING}),
        (TRANSCRIPTIONS, {"response_format": "diarized_json", **EVERYTHING}),
        (TRANSCRIPTIONS, {"response_format": "diarized_json", "stream": "true"}),
        ("/v1/audio/translations", {"stream": "true", "stream_continuous_usage_stats": "true", **EVERYTHING}),
        ("/asr", {}),
    ],
)
def test_each_format_of_a_transcript(server, document, route, fields):
    assert check_reply(document, upload(server, route, language="en", **fields))


def test_a_transcript_with_channels_and_skipped_audio(server, document):
    speech = np.concatenate([np.zeros(20 * SAMPLE_RATE, np.float32), samples_of(DOOR)])
    stereo = io.BytesIO()
    with wave.open(stereo, "wb") as file:
        file.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((np.stack([speech, 0 * speech], 1) * 32767).astype("<i2").tobytes())
    reply = upload(server, file=stereo.getvalue(), language="en", channels="separate", **EVERYTHING)
    [body] = check_reply(document, reply)
    assert all("channel" in body[key][0] for key in ("skipped", "segments", "words"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": user("Hello")}),
        ("/v1/chat/completions", {"messages": user(audio(tone(0.5))), "logprobs": True, "top_logprobs": 2}),
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/completions", {"prompt": [[5, 6], "Hello"], "n": 2, "logprobs": 2, "stop": "x"}),
    ],
)
def test_completions(chat_server, document, route, fields, stream):
    body = fields | {"max_tokens": 3, "stream": stream, "stream_options": {"include_usage": stream}}
    validate(
        document,
        document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"],
        body,
    )
    assert "usage" in check_reply(document, chat_server.http.post(route, json=body))[-1]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
        ("/tokenize", {"messages": user("Hello")}),
        ("/detokenize", {"tokens": [5, 6]}),
    ],
)
def test_the_tokenizers_routes(chat_server, document, route, body):
    assert check_reply(document, chat_server.http.post(route, json=body))


def test_every_route_that_takes_no_body(server, document):
    created = post(server, None, "jobs")
    check_reply(document, created)
    id = created.json()["id"]
    wait_for(lambda: server.http.get(f"/v1/audio/jobs/{id}").json()["finished_at"])
    job = "/v1/audio/jobs/{id}"
    for path, body in (job, {"title": "Door"}), (f"{job}/paragraphs", {"revision": 0}), (f"{job}/stop", None):
        check_reply(document, server.http.post(path.format(id=id), json=body), path=path)
    ticket = server.http.get(f"/v1/audio/jobs/{id}/ticket").json()
    check_reply(document, server.http.get(UPLOAD, params=ticket))
    for method, path in sorted(operations(document), reverse=True):  # so that DELETE comes last
        if method != "post" and path != UPLOAD:
            check_reply(
                document, server.http.request(method, path.format(name="whisper-1", id=id)), path=path
            )
    check_reply(document, server.http.post("/detect-language", files={"audio_file": DOOR.path.read_bytes()}))


def test_errors(server, document):
    check_reply(document, server.http.get("/v1/models?colour=red"), 400)
    check_reply(document, server.http.get("/v1/models/other"), 404, "/v1/models/{name}")
    check_reply(document, upload(server, model="other"), 404)
    check_reply(document, server.http.post("/start_profile"), 404)
    for headers in ({"origin": "http://stranger.test"}, {"host": "rebound.test"}):
        check_reply(document, server.http.get("/openapi.json", headers=headers), 403)
    with server.with_flags("--max-num-queued-reqs", "0") as full:
        check_reply(document, upload(full), 503)


def test_the_document_says_which_routes_need_the_key(server, document):
    assert not any("security" in operation for operation in operations(document).values())
    with server.with_flags("--api-key", "secret", "--root-path", "/speech") as guarded:
        document = guarded.http.get("/openapi.json").json()
        assert document["servers"] == [{"url": "/speech"}]
        assert document["components"]["securitySchemes"] == {"ApiKey": {"type": "http", "scheme": "bearer"}}
        for (method, path), operation in operations(document).items():
            reply = guarded.http.request(method, path.format(name="whisper-1", id="a"))
            open_status = 503 if path == UPLOAD else 200  # This server has no jobs.
            check_reply(document, reply, 401 if "security" in operation else open_status, path)


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_fastapis_pages_are_off(server, path):
    assert server.http.get(path).status_code == 404
