"""What voice frameworks send with their default settings, and the parts of the reply that they read.

The requests are those of livekit-plugins-openai 1.8.9, pipecat-ai 1.15.0 and openai-agents 0.30.0.
"""

import json

import numpy as np
import pytest
from websockets.sync.client import connect

from tests.server.realtime_client import pcm
from tests.server.running import post
from tests.spoken import DOOR, samples_of, words

PCM = {"type": "audio/pcm", "rate": 24000}
LIVEKITS_VAD = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 600, "silence_duration_ms": 350}
SPEECH_THEN_PAUSE = pcm(np.concatenate([samples_of(DOOR), np.zeros(24000)]), 24000)


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(
            {"model": "gpt-4o-mini-transcribe", "language": "en", "response_format": "json"}, id="LiveKit"
        ),
        pytest.param({"model": "gpt-transcribe", "language": "en"}, id="Pipecat"),
        pytest.param({"model": "gpt-transcribe"}, id="Agents"),
    ],
)
def test_an_upload(server, fields):
    assert post(server, **fields).json()["text"] == DOOR.text


@pytest.mark.parametrize(
    ("query", "audio_input", "commits"),
    [
        pytest.param(
            "&model=gpt-4o-mini-transcribe",
            {
                "transcription": {"model": "gpt-4o-mini-transcribe", "language": "en"},
                "turn_detection": LIVEKITS_VAD,
            },
            False,
            id="LiveKit",
        ),
        pytest.param(
            "&model=gpt-realtime-whisper",
            {"transcription": {"model": "gpt-realtime-whisper", "language": "en"}},
            True,
            id="LiveKit, own commits",
        ),
        pytest.param(
            "",
            {"transcription": {"model": "gpt-live-transcribe", "keywords": [], "languages": ["en"]}},
            True,
            id="LiveKit, own commits, model only in the update",
        ),
        pytest.param(
            "",
            {"transcription": {"model": "gpt-realtime-whisper", "language": "en"}, "turn_detection": None},
            True,
            id="Pipecat",
        ),
        pytest.param(
            "",
            {"transcription": {"model": "gpt-transcribe"}, "turn_detection": {"type": "semantic_vad"}},
            False,
            id="Agents",
        ),
    ],
)
def test_a_realtime_session(server, dial, query, audio_input, commits):
    line = dial(server, f"/v1/realtime?intent=transcription{query}")
    line.send(
        "session.update",
        session={"type": "transcription", "audio": {"input": {"format": PCM, **audio_input}}},
    )
    line.until("session.updated")
    line.speak(SPEECH_THEN_PAUSE)
    events = line.commit() if commits else line.until("completed")
    assert words(events[-1]["transcript"]) == words(DOOR.text)
    assert any(event["type"].endswith("speech_stopped") for event in events) != commits


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((name, 200) for name in ("gpt-4o-transcribe", "gpt-4o-transcribe-diarize", "tiny")),
        ("gpt-4o-mini-transcribe-2025-12-15", 200),
        *((name, 404) for name in ("gpt-4o", "base", "tiny.en")),
    ],
)
def test_the_names_of_the_model(server, name, status):
    assert server.http.get(f"/v1/models/{name}").status_code == status


def test_detection_that_is_asked_for_holds_with_any_model(server, dial):
    line, named = dial(server), {"model": "gpt-realtime-whisper"}
    line.update(transcription=named, turn_detection=LIVEKITS_VAD)
    line.send("session.update", session={"audio": {"input": {"transcription": named}}})
    assert line.receive()["session"]["audio"]["input"]["turn_detection"] == LIVEKITS_VAD


@pytest.mark.parametrize(
    ("session", "complaint"),
    [
        ({"modalities": ["text"], "turn_detection": {"idle_timeout_ms": None}}, None),
        ({"modalities": ["video"]}, "modalities"),
        ({"turn_detection": {"idle_timeout_ms": 1}}, "idle_timeout_ms must be"),
        (
            {"turn_detection": {"idle_timeout_ms": 5000}, "input_audio_transcription": {"vad_filter": False}},
            "needs vad_filter",
        ),
        ({"turn_detection": {"threshold": True}}, "must be a number"),
        ({"input_audio_transcription": {"temperature": True}}, "must be a number"),
    ],
)
def test_a_field_is_refused_with_the_reason_unless_it_asks_for_nothing(server, dial, session, complaint):
    answer = dial(server).ask(json.dumps({"type": "transcription_session.update", "session": session}))
    if complaint:
        assert complaint in answer["error"]["message"]
    else:
        assert answer["type"] == "transcription_session.updated"


def test_a_session_that_is_asked_to_speak_says_that_it_cannot(server, dial):
    update = {"type": "transcription_session.update", "session": {"modalities": ["text", "audio"]}}
    [warning] = dial(server).ask(json.dumps(update))["warnings"]
    assert "only text" in warning


def test_an_idle_timeout_counts_the_audio_in_which_nobody_speaks(server, dial):
    line = dial(server)
    line.update(turn_detection={"idle_timeout_ms": 2000})
    line.speak(pcm(np.concatenate([np.zeros(5 * 16000), samples_of(DOOR), np.zeros(3 * 16000)])))
    events = line.until("completed") + line.until("timeout_triggered")
    [stopped] = (event["audio_end_ms"] for event in events if event["type"].endswith("speech_stopped"))
    assert [
        (event["audio_start_ms"], event["audio_end_ms"])
        for event in events
        if event["type"].endswith("timeout_triggered")
    ] == [(0, 2000), (2000, 4000), (stopped, stopped + 2000)]


def test_a_sessions_address_may_hold_its_language(server, dial):
    line = dial(server, "/v1/realtime?language=de")
    for transcription, expected in (({"fallback": False}, "de"), ({"languages": ["de,en"]}, "en")):
        line.update(transcription=transcription)
        line.speak(pcm(samples_of(DOOR)))
        assert line.commit()[-1]["languages"] == [{"code": expected}]
    assert dial(server, "/ws?hotwords=a,b&language=xx").receive()["error"].count("xx") == 1


@pytest.mark.parametrize(
    "address", ["/v1/realtime?colour=red", "/v1/realtime?intent=colour", "/ws?colour=red"]
)
def test_anything_else_in_a_sessions_address_is_refused(server, address):
    with connect(str(server.http.base_url.copy_with(scheme="ws")) + address, proxy=None) as socket:
        assert "colour" in str(json.loads(socket.recv(120))["error"])
