"""Fields as people really send them: with commas, in the query string, and straight from a saved file."""

import io
import json

import pytest

from stapes.server.protocol.transcriptions import TranscriptionRequest
from stapes.server.routes.page import PAGE_FILES
from tests.server.running import every_route
from tests.spoken import DOOR

ROUTE = "/v1/audio/transcriptions"
TERMS = "Zoë Müller\nfront door\nCafé\n"


def form_of(*fields):
    return TranscriptionRequest.parse(
        TranscriptionRequest.decode([("file", io.BytesIO()), *fields])
    ).to_params()


def send(server, address=ROUTE, **fields):
    parts = {name: (None, value) for name, value in fields.items()}
    return server.http.post(address, files={"file": DOOR.path.read_bytes(), **parts})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("languages", ["en,de"]),
        ("languages[]", ["en, de"]),
        ("languages[]", ["en", "de"]),
        ("languages", ['["en", "de"]']),
    ],
)
def test_two_candidates(name, values):
    assert form_of(*((name, value) for value in values)).options.languages == ("en", "de")


def test_the_other_lists_take_commas_too():
    form = form_of(
        ("timestamp_granularities", "word,segment"),
        ("include[]", "srt, vtt"),
        ("hotwords", "a,b"),
        ("hotwords", "c"),
        ("keywords", "d,e"),
        ("keywords[]", "Smith, John"),
    )
    assert form.reply.extras == {"word", "segment", "srt", "vtt"}
    assert [hotword.text for hotword in form.options.hotwords] == ["a", "b", "c", "d", "e", "Smith, John"]


def test_the_second_candidate_can_win(server):
    assert send(server, languages="de,en").json()["languages"] == [{"code": "en"}]
    assert "languages" in send(server, language="en,de").json()["error"]["message"]


def test_a_track_is_chosen_by_number(server):
    assert send(server, audio_track="1").json()["text"] == DOOR.text
    assert send(server, audio_track="2").json()["error"]["param"] == "audio_track"


def test_a_forms_fields_may_stand_in_the_query_string(server):
    assert send(server, f"{ROUTE}?response_format=srt&prompt=").text.startswith("1\n00:00:0")
    assert "words" not in send(server, "/asr?timestamp=false").json()["segments"][0]


@pytest.mark.parametrize(
    ("address", "param"),
    [
        (f"{ROUTE}?language=de", "language"),  # The form says otherwise.
        (f"{ROUTE}?stream", "stream"),
        (f"{ROUTE}?prompt=caf%E9", "prompt"),
        ("/v1/audio/translations?output=srt", "output"),
        ("/asr?temperature=warm", "temperature"),
    ],
)
def test_a_query_that_cannot_be_honoured_is_refused_by_name(server, address, param):
    assert send(server, address, language="en").json()["error"]["param"] == param


def test_only_the_routes_for_probes_and_the_page_let_a_query_pass(server):
    passed = set()
    for method, path in every_route():
        files = {"audio_file" if path == "/detect-language" else "file": b"a"}
        reply = server.http.request(method, f"{path}?colour=red", files=files)
        if reply.status_code != 400 or reply.json()["error"]["param"] != "colour":
            passed.add(path)
    assert passed == {"/health", "/version", "/metrics", "/openapi.json", *PAGE_FILES}


@pytest.mark.parametrize("name", ["hotwords", "keywords[]", "prompt"])
def test_a_file_from_notepad_gives_the_clean_result(server, name):
    clean, saved = (
        send(server, **{name: text, "include[]": "logprobs"}).json()
        for text in (TERMS.encode(), TERMS.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    assert saved == clean
    assert clean["logprobs"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TERMS.encode("utf-16"), "UTF-16"),
        ("door".encode("utf-16-le"), "UTF-16"),
        ("开放时间".encode("utf-16"), "UTF-16"),
        (TERMS.encode("cp1252"), "Windows-1252"),
    ],
)
def test_another_encoding_is_named(server, data, cause):
    error = send(server, hotwords=data).json()["error"]
    assert error["param"] == "hotwords"
    assert cause in error["message"]


def test_json_in_another_encoding_is_named(server):
    reply = server.http.post("/tokenize", content=json.dumps({"prompt": "a"}).encode("utf-16"))
    assert "UTF-8" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *(
            ("/v1/completions", {name: True})
            for name in ("temperature", "n", "seed", "max_tokens", "logprobs")
        ),
        *(("/v1/completions", {name: True}) for name in ("best_of", "length_penalty")),
        ("/v1/completions", {"echo": 0}),
        ("/v1/completions", {"logit_bias": {"5": True}}),
        ("/v1/chat/completions", {"top_logprobs": False}),
        ("/detokenize", {"tokens": [True]}),
        ("/start_profile", {"max_iterations": True}),
    ],
)
def test_booleans_and_numbers_are_not_each_other(server, route, fields):
    assert server.http.post(route, json=fields).json()["error"]["param"] == next(iter(fields))
