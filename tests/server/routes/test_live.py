"""The WebSocket protocols."""

import base64
import json

import av
import numpy as np
import pytest
from openai.types.realtime import ConversationItemInputAudioTranscriptionCompletedEvent as Completed
from openai.types.realtime import SessionCreatedEvent, SessionUpdatedEvent
from websockets.exceptions import InvalidStatus

from stapes.cli.main import main
from tests.server.faults import engine_hooks
from tests.server.realtime_client import final_events, joined, pcm, pieces
from tests.server.running import serving_in_process, wait_for
from tests.spoken import DOOR, KEYS, RIVER, dialogue, long_speech, samples_of, words

SAID = words(f"{RIVER.text} {DOOR.text} {KEYS.text}")


def test_the_official_client_with_turn_detection_at_24_khz(server):
    with server.client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        SessionCreatedEvent.model_validate(connection.recv().to_dict())
        audio_input = {
            "format": {"type": "audio/pcm", "rate": 24000},
            "transcription": {"model": "whisper-1", "language": "en", "keywords": ["kitchen"]},
            "turn_detection": {"type": "server_vad", "silence_duration_ms": 600},
        }
        connection.session.update(session={"type": "transcription", "audio": {"input": audio_input}})
        SessionUpdatedEvent.model_validate(connection.recv().to_dict())
        for piece in pieces(pcm(long_speech(1), 24000), 4800):
            connection.input_audio_buffer.append(audio=base64.b64encode(piece).decode())
        items = {}
        while sum(events[-1].type.endswith("completed") for events in items.values()) < 3:
            event = connection.recv()
            items.setdefault(event.item_id, []).append(event)
    previous = None
    for (item, events), clip in zip(items.items(), (RIVER, DOOR, KEYS), strict=True):
        started, stopped, committed, completed = (e for e in events if not e.type.endswith("delta"))
        assert (stopped.audio_end_ms - started.audio_start_ms) * 16 == pytest.approx(
            len(samples_of(clip)), abs=12000
        )
        assert committed.previous_item_id == previous
        assert words(Completed.model_validate(completed.to_dict()).transcript) == words(clip.text)
        assert "".join(e.delta for e in events if e.type.endswith("delta")) == completed.transcript
        previous = item


@pytest.mark.parametrize("law", ["ulaw", "alaw"])
def test_g711_in_the_beta_spelling(server, dial, law):
    codec = av.CodecContext.create(f"pcm_{law.replace('u', 'mu')}", "w")
    codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm(samples_of(DOOR), 8000), "<i2")[None], "s16", "mono")
    frame.sample_rate = 8000
    line = dial(server)
    line.send(
        "transcription_session.update", session={"input_audio_format": f"g711_{law}", "turn_detection": None}
    )
    line.until("transcription_session.updated")
    line.speak(b"".join(map(bytes, codec.encode(frame))), 160)
    assert words(line.commit()[-1]["transcript"]) == words(DOOR.text)


def test_text_comes_before_the_commit_and_an_item_can_have_speakers_and_subtitles(server, dial):
    line = dial(server)
    line.update(["tail", "words", "segments", "srt"], transcription={"num_speakers": 2})
    line.speak((data := pcm(dialogue()))[:128000])
    early = line.until("tail") + line.until("delta")
    line.speak(data[128000:])
    *events, done = early + line.commit()
    assert joined(events) == done["transcript"]
    assert [word["word"] for e in events for word in e.get("words", ())] == [
        word["word"] for word in done["words"]
    ]
    assert [done["words"][i]["speaker"] for i in (0, -10, -1)] == ["SPK0", "SPK1", "SPK0"]
    assert "Speaker B" in done["srt"]


def test_vllms_dialect(server, dial):
    line = dial(server)
    assert {"id", "created"} < line.greeting.keys()
    assert line.ask('{"type": "session.update", "model": "other"}')["code"] == "model_not_found"
    line.send("session.update", model="openai/whisper-tiny")
    assert line.ask('{"type": "input_audio_buffer.commit", "final": true}') == {
        "type": "error",
        "error": "there is no audio to commit",
        "code": "invalid_audio",
    }
    for _ in range(2):
        line.send("input_audio_buffer.commit")
        line.speak(pcm(long_speech(1)), 4096)
        line.send("input_audio_buffer.commit", final=True)
        *deltas, done = line.until("transcription.done")
        assert {delta["type"] for delta in deltas} == {"transcription.delta"}
        assert (joined(deltas), words(done["text"])) == (done["text"], SAID)
        assert done["usage"]["completion_tokens"] > len(SAID)


def test_funasrs_commands(server, dial):
    line = dial(server, "/ws")
    assert "before START" in line.ask(bytes(320))["error"]
    assert line.ask("LANGUAGE:英文") == {"event": "language_set", "language": "英文"}
    assert line.ask("hotwords: kitchen,keys")["hotwords"] == ["kitchen", "keys"]
    assert line.ask("POSTPROCESS_HOTWORDS:river=>Rhine")["event"] == "postprocess_hotwords_set"
    assert line.ask('OPTIONS:{"repetition_penalty": 1.05}') == {"event": "options_set"}
    assert line.ask("SPK:true") == {"event": "spk_set", "spk": True}
    assert "klingon" in line.ask("LANGUAGE:klingon")["error"]
    for _ in range(2):
        assert line.ask("START") == {"event": "started"}
        data = pcm(long_speech(1))
        assert not any(line.ask(piece)["is_final"] for piece in pieces(data[:128000], 3200))
        wait_for(lambda: line.ask(b"")["partial"].startswith("We walked"))
        assert line.ask(data[128000:])["duration_ms"] == len(data) // 32
        final, stopped = line.ask("STOP"), line.receive()
        assert (final["is_final"], final["partial"], stopped) == (True, "", {"event": "stopped"})
        assert words(" ".join(s["text"] for s in final["sentences"])) == [
            w.replace("river", "rhine") for w in SAID
        ]
        assert final["sentences"][0]["start"] < 500 < 14000 < final["sentences"][-1]["end"] < 16000
        assert {sentence["spk"] for sentence in final["sentences"]} == {0}
    assert line.ask("STOP") == {"event": "stopped"}


BAD_FRAMES = [
    ('{"type": "input_audio_buffer.commit", "event_id": "e1"}', "input_audio_buffer_commit_empty"),
    ('{"type": "session.update", "sesion": {}}', "invalid_event"),
    ("{", "invalid_json"),
    ("[" * 100_000, "invalid_json"),
    ("[]", "invalid_event"),
    (b"\0\0", "invalid_event"),
    ('{"type": ["response.create"]}', "unknown_event"),
    ('{"type": "input_audio_buffer.append", "audio": "***"}', "invalid_audio"),
    ('{"type": "input_audio_buffer.append"}', "invalid_audio"),
    ('{"type": "session.update", "session": {"voice": "a"}}', "invalid_event"),
    (
        '{"type": "session.update", "session": {"input_audio_transcription": {"language": "xx"}}}',
        "invalid_event",
    ),
    (
        '{"type": "session.update", "session": {"input_audio_transcription": {"model": "a"}}}',
        "model_not_found",
    ),
    ('{"type": "session.update", "session": {"turn_detection": {"threshold": 7}}}', "invalid_event"),
]


def test_bad_frames_a_clear_and_a_vanished_neighbour_leave_a_session_whole(server, dial):
    line, neighbour = dial(server), dial(server)
    line.update()
    for frame, code in BAD_FRAMES:
        assert line.ask(frame)["error"]["code"] == code
    neighbour.speak(pcm(long_speech(3), 24000))
    line.speak(pcm(samples_of(KEYS)))
    line.send("input_audio_buffer.clear")
    line.until("cleared")
    line.speak(pcm(samples_of(DOOR)))
    neighbour.socket.socket.shutdown(2)
    assert words(line.commit()[-1]["transcript"]) == words(DOOR.text)
    line.speak(bytes(32000 * 3))
    assert [(e["transcript"], len(e["warnings"])) for e in line.commit()[-1:]] == [("", 1)]
    wait_for(lambda: "\nvllm:websocket_connections_active 1.0" in server.http.get("/metrics").text)


def test_only_a_real_change_of_settings_ends_what_is_in_hand(server, dial):
    line, data = dial(server), pcm(samples_of(RIVER))
    assert line.ask('{"type": "session.update"}')["type"] == "error"
    line.update(transcription={"temperature": 0.01, "chunk_ms": 10000})
    line.speak(data[:100000])
    line.send("session.update", session={})
    assert line.receive()["type"] == "session.updated"
    line.speak(data[100000:])
    line.send("session.update", session={"turn_detection": {"type": "server_vad"}})
    *_, done, _ = line.until("session.updated")
    assert words(done["transcript"]) == words(RIVER.text)


@pytest.mark.parametrize("seconds", [1.1, 2.3, 3.9])
def test_silence_after_a_commit_in_mid_word_gives_no_words(server, dial, seconds):
    line = dial(server)
    line.update()
    line.speak(pcm(samples_of(RIVER)[: round(seconds * 16000)]))
    line.commit()
    line.speak(bytes(64000))
    assert line.commit()[-1]["transcript"] == ""


def test_the_key_and_the_number_of_sessions(server, dial):
    in_protocol = {"subprotocols": ["realtime", "openai-insecure-api-key.k%2C1"]}
    in_header = {"additional_headers": {"Authorization": "Bearer k,1"}}
    with server.with_flags("--api-key", "k,1", "--max-live-sessions", "2") as guarded:
        for path in ("/v1/realtime", "/ws", "/"):
            with pytest.raises(InvalidStatus, match="403"):
                dial(guarded, path)
        for key in (in_protocol, in_header):
            assert dial(guarded, **key).greeting["type"] == "session.created"
        assert "--max-live-sessions" in dial(guarded, **in_protocol).greeting["error"]["message"]


def test_an_idle_session_delivers_its_text_and_ends(server, dial):
    data = pcm(samples_of(DOOR), 24000)
    with server.with_flags("--live-idle-timeout", "1.5") as limited:
        (line := dial(limited)).speak(data)
        reason = "nothing has come for 1.5 seconds (--live-idle-timeout)"
        assert final_events(line) == (words(DOOR.text), reason, 1008)


def test_a_session_that_is_too_long_delivers_its_text_and_ends(server, dial):
    with server.with_flags("--max-audio-seconds", "20") as limited:
        (line := dial(limited)).speak(pcm(long_speech(1), 24000) + bytes(48000 * 5), 10**7)
        reason = "the session has reached its limit of 20 seconds (--max-audio-seconds)"
        assert final_events(line)[:2] == (SAID, reason)


def test_a_lagging_server_refuses_sessions_and_a_shutdown_delivers_their_text(server, dial):
    def is_refused():
        with (newcomer := dial(limited)).socket:
            return "--max-live-lag" in str(newcomer.greeting)

    with server.with_flags("--max-live-lag", "0.2") as limited, engine_hooks(server.folder):
        (server.folder / "gate").write_text("99")
        (line := dial(limited)).speak(pcm(samples_of(DOOR), 24000), 10**7)
        wait_for(is_refused)
        limited.terminate()
        (server.folder / "gate").unlink()
        assert final_events(line) == (words(DOOR.text), "the server is shutting down", 1012)


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen3-asr", "fun-asr-ctc"])
def test_the_audio_language_models_serve_sessions(saved, tmp_path, dial, name):
    with serving_in_process(tmp_path, saved(name)[0], "--quantization", "int8") as server:
        line = dial(server)
        line.update(
            ["words"], transcription={"hotwords": "Stapes", "repetition_penalty": 1.3, "fallback": False}
        )
        assert line.ask('{"type": "input_audio_buffer.commit"}')["type"] == "error"
        line.speak(pcm(samples_of(DOOR)))
        *events, done = line.commit()
        assert joined(events) == done["transcript"] != ""


def test_the_benchmark_feeds_at_speaking_pace(server, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"audio": str(DOOR.path), "text": DOOR.text}))
    flags = f"--backend openai-realtime --port {server.http.base_url.port} --num-prompts 2 --result-filename"
    assert (
        main(
            [
                "bench",
                "serve",
                "--dataset-path",
                str(tmp_path / "a.jsonl"),
                *flags.split(),
                str(tmp_path / "r"),
            ]
        )
        == 0
    )
    result = json.loads((tmp_path / "r").read_text())
    assert (result["completed"], result["wer"]) == (2, 0)
    assert result["rtfx"] <= 2
    assert 0 < result["median_final_delay_ms"] < result["p99_word_delay_ms"]
