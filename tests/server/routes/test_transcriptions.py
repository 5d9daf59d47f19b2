"""The transcription and translation routes, and those that describe the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import stapes
from stapes.utils.native import native_kernels
from tests.server.running import MODEL, post
from tests.shared_speech import manifest, needs_speech
from tests.spoken import DOOR, KEYS, RIVER, long_speech, wav_bytes, words


@pytest.mark.parametrize("model", [MODEL, "whisper-1", "fun-asr-nano"])
def test_the_official_client(server, model):
    reply = server.audio.transcriptions.create(model=model, file=DOOR.path)
    assert words(reply.text) == words(DOOR.text)
    assert (reply.usage.type, reply.usage.seconds, reply.warnings) == ("duration", 3, [])
    assert reply.languages[0].code == "en"
    assert (
        server.audio.transcriptions.create(model=model, file=DOOR.path, response_format="text")
        == reply.text + "\n"
    )


def test_the_official_client_streaming(server):
    *deltas, done = server.audio.transcriptions.create(model=MODEL, file=RIVER.path, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert len(deltas) > 20
    assert done.type == "transcript.text.done"
    whole = server.audio.transcriptions.create(model=MODEL, file=RIVER.path)
    assert "".join(event.delta for event in deltas) == done.text == whole.text
    assert done.usage.total_tokens == done.usage.input_tokens + done.usage.output_tokens


@pytest.mark.parametrize(
    ("route", "kind"), [("transcriptions", "transcription"), ("translations", "translation")]
)
def test_a_stream_as_vllms_benchmark_asks_for_and_reads_it(server, route, kind):
    flags = dict.fromkeys(["stream", "stream_include_usage", "stream_continuous_usage_stats"], "True")
    reply = post(server, route=route, model=MODEL, language="en", max_completion_tokens="1024", **flags)
    assert reply.headers["content-type"].startswith("text/event-stream")
    *frames, end, nothing = reply.text.split("\n\n")
    assert (end, nothing) == ("data: [DONE]", "")
    *chunks, last = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert {chunk["object"] for chunk in chunks} == {f"{kind}.chunk"}
    assert chunks[0]["choices"][0]["delta"]["content"]
    assert words("".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)) == words(DOOR.text)
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, len(chunks) + 1))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(chunks))


@needs_speech
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about translations
def test_german_is_detected_and_can_be_translated(server):
    audio = next(
        row["audio"] for row in manifest("multilingual/manifest.jsonl") if "fleurs-de" in row["audio"].name
    )
    reply = server.audio.transcriptions.create(model=MODEL, file=audio)
    assert reply.languages[0].code == "de"
    assert "the" not in words(reply.text)
    assert "the" in words(server.audio.translations.create(model=MODEL, file=audio).text)


def test_long_audio_is_transcribed_to_its_end(server):
    reply = post(server, wav_bytes(long_speech(5))).json()
    assert [word for word in words(reply["text"]) if word in ("river", "door", "kitchen")] == [
        "river",
        "door",
        "kitchen",
    ] * 5
    assert reply["usage"]["seconds"] == 80


def test_sampling_fields_take_effect(server):
    def text(**fields):
        return post(server, KEYS.path.read_bytes(), max_completion_tokens="25", **fields).json()["text"]

    assert (
        text(temperature="2", seed="1") == text(temperature="2", seed="1") != text(temperature="2", seed="2")
    )
    assert (
        text(temperature="2", top_k="1")
        == text(n="1", chunking_strategy="auto", language="EN-us", use_beam_search="false", prompt="")
        == text()
    )
    assert text(repetition_penalty="50") != text()


def test_warnings_reach_text_replies_in_a_header(server):
    reply = post(server, response_format="text", max_completion_tokens="2")
    assert reply.text == "Please close\n"
    assert "cut off" in json.loads(reply.headers["x-stapes-warnings"])[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("language", "klingon"),
        ("temperature", "nan"),
        ("temperature", "warm"),
        ("temperature", ["0", "1"]),
        ("repetition_penalty", "0"),
        ("max_completion_tokens", "0"),
        ("seed", "9" * 30),
        ("stream", "perhaps"),
        ("stream_include_usage", "true"),
        ("response_format", "xml"),
        ("num_speakers", "0"),
        ("n", "5"),
        ("beam_size", "17"),
        ("length_penalty", "2"),
        ("to_language", "fr"),
        ("channels", "left"),
        ("chunking_strategy", "[]"),
        ("chunking_strategy[type]", "semantic_vad"),
        ("chunking_strategy[threshold]", "2"),
        ("known_speaker_names[]", "Ann"),
        ("watermarking", "true"),
        ("vllm_xargs", '{"a": 1}'),
        ("task", "translate"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, name, value):
    reply = post(server, **{name: value})
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"], error["param"]) == (
        400,
        400,
        "BadRequestError",
        name,
    )


def test_bad_requests_fail_alone(server):
    bad = {"empty": b"", "no samples": wav_bytes([]), "not audio": b"just some text" * 99}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda audio: post(server, audio), [None, *bad.values(), None] * 2))
    assert [reply.status_code for reply in replies] == [200, 400, 400, 400, 200] * 2
    assert {reply.json()["text"] for reply in replies if reply.is_success} == {DOOR.text}
    assert {reply.json()["error"]["param"] for reply in replies if reply.is_error} == {"file"}
    assert post(server, b"", stream="true").status_code == 400


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"json": {"file": "a.wav"}},
        {"data": {"file": "a.wav"}},
        {"content": b"nonsense", "headers": {"content-type": "multipart/form-data"}},
        {"content": b"nonsense", "headers": {"content-type": "multipart/form-data; boundary=x"}},
    ],
)
def test_a_body_without_an_upload(server, body):
    assert server.http.post("/v1/audio/transcriptions", **body).json()["error"]["code"] == 400


def test_an_unknown_model_or_route(server):
    with pytest.raises(openai.NotFoundError, match=MODEL):
        server.audio.transcriptions.create(model="openai/whisper-large-v3", file=DOOR.path)
    assert server.http.get("/v1/nothing").json()["error"]["code"] == 404


def test_the_routes_that_describe_the_server(server):
    assert [(model.id, model.root, model.max_model_len) for model in server.models.list()] == [
        (MODEL, MODEL, 448)
    ]
    assert server.models.retrieve(MODEL).root == MODEL
    health = server.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    version = server.http.get("/version").json()
    assert (version["version"], version["backend"]) == (stapes.__version__, "cpu")
    assert version["isa"] in native_kernels()


def test_a_stream_tells_its_progress_to_openais_client_even_without_text(server):
    audio = wav_bytes(np.repeat(long_speech(4)[:, None], 2, 1).ravel(), channels=2)
    for fields in {}, {"channels": "separate"}:
        events = server.audio.transcriptions.create(
            model="whisper-1", file=("a.wav", audio), stream=True, extra_body=fields
        )
        progress = [event.progress for event in events if event.type == "transcript.text.delta"]
        assert (progress, progress[-1]) == (sorted(progress), 1)
        assert any(0.2 < share < 0.8 for share in progress)


def test_priority_changes_no_text_and_fcfs_refuses_it(server, monkeypatch):
    assert post(server, priority="-3").json() == post(server).json()
    monkeypatch.setattr(server._state.registry.default.engine, "has_priorities", False)
    assert post(server, priority="-3").json()["error"]["param"] == "priority"
    assert post(server, priority="0").status_code == 200
