"""Whatever a route's fields hold, the answer is a result or a refusal, and every page comes back."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.server.json_body import JsonScanner
from stapes.server.protocol.completions import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeTextRequest,
)
from stapes.server.protocol.funasr import AsrRequest
from stapes.server.protocol.transcriptions import TranscriptionRequest
from tests.audio.media import tone
from tests.server.chat_parts import audio, saved_tensor, user
from tests.server.faults import engine_hooks
from tests.server.running import MODEL, serving_in_process, wait_for
from tests.spoken import DOOR, wav_bytes

WORDS = "en de zh auto json text srt vtt verbose_json diarized_json word segment logprobs separate server_vad"
ODD = [
    "",
    " ",
    "\0",
    "<|im_end|>",
    "<|startoftranscript|>",
    "<|audio_pad|>",
    "{}",
    "[]",
    "²",
    "٣",
    "9" * 5000,
]
NUMBERS = st.sampled_from(
    [0, 1, 2, 3, -1, 0.5, 1.3, 16, 100, -100, 639, 640, 2**31, 2**63, 10**400, 5e-324, 1e308]
)
LIKELY = st.sampled_from([0, 1, 2, 5e-324, True, False, "a", "en"])
SCALARS = NUMBERS | st.floats() | st.booleans() | st.sampled_from(WORDS.split() + ODD) | st.text(max_size=9)
VALUES = st.recursive(
    SCALARS | st.sampled_from([None, "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["1", "640", "²", "\ud800", "include_usage"]), inner, max_size=2)
    ),
    max_leaves=4,
)
ROWS = [saved_tensor(torch.full((2, 128), value)) for value in (0.0, 1.0, 3e38)]
PARTS = (
    st.sampled_from(
        [audio(tone(0.5)), audio(tone(0.001)), *({"type": "prompt_embeds", "data": r} for r in ROWS)]
    )
    | st.builds(
        lambda kind, value: {"type": kind, kind: value},
        st.sampled_from(["text", "input_audio", "audio_url", "audio_embeds"]),
        VALUES | st.sampled_from(ROWS),
    )
    | st.fixed_dictionaries({"type": VALUES})
    | VALUES
)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(["user", "system", "assistant"]) | VALUES,
            "content": st.lists(PARTS, max_size=2) | VALUES,
        },
        optional={"name": VALUES},
    ),
    max_size=2,
)


def field_names(*schemas):
    return sorted({name for schema in schemas for name in schema.model_json_schema()["properties"]})


LISTS = ["languages[]", "hotwords[]", "keywords[]", "include[]", "timestamp_granularities[]"]
FORM_NAMES = [name for name in [*field_names(TranscriptionRequest, AsrRequest), *LISTS] if name != "file"]
JSON_NAMES = field_names(ChatCompletionRequest, CompletionRequest, TokenizeTextRequest, DetokenizeRequest)
BASES = {
    "/v1/chat/completions": {"messages": user(audio(tone(0.5))), "max_tokens": 3},
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}
CLIP = DOOR.path.read_bytes()
FILES = st.sampled_from([CLIP, CLIP, CLIP, wav_bytes(tone(0.001)), CLIP[:5000], b""])


@pytest.fixture(scope="module", params=["whisper", "qwen3-asr"])
def server(request, saved, tmp_path_factory):
    model = (
        [MODEL, "--max-model-len", "40"]
        if request.param == "whisper"
        else [saved(request.param)[0], "--max-model-len", "500"]
    )
    flags = ["--quantization", "int8", "--enable-prompt-embeds", "--enable-mm-embeds"]
    folder = tmp_path_factory.mktemp("fields")
    with engine_hooks(folder), serving_in_process(folder, *model, *flags) as running:
        yield running


def check_until_served(server, send, fields):
    """A refused field is left out and the rest sent again, so that odd mixtures do reach the engine."""
    while True:
        check(server, reply := send(fields))
        if reply.is_success or (refused := reply.json()["error"]["param"]) is None:
            return
        before, fields = fields, {name: v for name, v in fields.items() if name.removesuffix("[]") != refused}
        if len(fields) == len(before):
            return


def check(server, reply):
    assert reply.status_code in (200, 400, 404), reply.text
    if reply.is_error:
        assert reply.json()["error"]["message"]
    elif reply.headers["content-type"].startswith("text/event-stream"):
        assert reply.text.endswith("data: [DONE]\n\n")
        assert 'data: {"error"' not in reply.text
    wait_for(lambda: server.held() == (0, 0))
    assert "Traceback" not in server.log.read_text()


@settings(max_examples=120)
@given(
    st.sampled_from(["/v1/audio/transcriptions", "/v1/audio/translations", "/asr"]),
    FILES,
    st.dictionaries(st.sampled_from(FORM_NAMES), (LIKELY | SCALARS).map(str), min_size=6, max_size=12),
)
def test_forms(server, route, file, fields):
    def send(fields):
        return server.http.post(route, files={"file": file}, data={"max_completion_tokens": "4"} | fields)

    check_until_served(server, send, fields)


@settings(max_examples=150)
@given(
    st.sampled_from([*BASES, *[*BASES][:2] * 2]),
    st.dictionaries(
        st.sampled_from(JSON_NAMES), LIKELY | st.lists(LIKELY, max_size=2) | VALUES, min_size=6, max_size=12
    ),
)
def test_json_bodies(server, route, fields):
    check_until_served(
        server, lambda own: server.http.post(route, content=json.dumps(BASES[route] | own)), fields
    )


@settings(max_examples=100)
@given(st.sampled_from(["/v1/chat/completions", "/tokenize"]), MESSAGES)
def test_messages(server, route, messages):
    limit = {"max_tokens": 3} if "chat" in route else {}
    check(server, server.http.post(route, content=json.dumps({"messages": messages, **limit})))


def measures(value):
    """Its commas and openings, and its depth."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measures(item) for item in (value.values() if isinstance(value, dict) else value)]
    return max(len(inner), 1) + sum(count for count, _ in inner), 1 + max(
        (depth for _, depth in inner), default=0
    )


TRICKY = st.text('"\\[]{},a')


@given(
    st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)), st.integers(1, 9)
)
def test_json_is_measured_alike_in_pieces_of_any_size(value, size):
    text, scanner = json.dumps(value).encode(), JsonScanner()
    for start in range(0, len(text), size):
        scanner.feed(text[start : start + size])
    assert (scanner.num_values, scanner.max_depth) == measures(value)
