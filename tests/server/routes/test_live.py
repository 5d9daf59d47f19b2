"""The WebSocket protocols, on a real server."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import av
import numpy as np
import pytest
from openai.types.realtime import ConversationItemInputAudioTranscriptionCompletedEvent as Completed
from openai.types.realtime import SessionCreatedEvent, SessionUpdatedEvent
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from stapes.cli.main import main
from tests.server.running import faulty_serving, post, serving, wait_for
from tests.spoken import DOOR, KEYS, RIVER, dialogue, long_speech, samples_of, words

TEXT = "conversation.item.input_audio_transcription"
SAID = words(f"{RIVER.text} {DOOR.text} {KEYS.text}")


def pcm(samples, rate=16000):
    resampled = np.interp(np.arange(0, len(samples), 16000 / rate), np.arange(len(samples)), samples)
    return (resampled * 32767).astype("<i2").tobytes()


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Line:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def speak(self, data, size=9001):
        for piece in pieces(data, size):
            self.send("input_audio_buffer.append", audio=base64.b64encode(piece).decode())

    def receive(self):
        return json.loads(self.socket.recv(120))

    def until(self, ending):
        events = [self.receive()]
        while not events[-1]["type"].endswith(ending):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def update(self, include=(), **heard):
        heard = {"format": {"type": "audio/pcm", "rate": 16000}, "turn_detection": None} | heard
        self.send("session.update", session={"audio": {"input": heard}, "include": include})
        return self.until("session.updated")[-1]

    def commit(self):
        self.send("input_audio_buffer.commit")
        return self.until("completed")

    def ask(self, frame):
        self.socket.send(frame)
        return self.receive()


@pytest.fixture
def dial():
    with ExitStack() as stack:

        def dial(server, path="/v1/realtime", **options):
            url = str(server.http.base_url.copy_with(scheme="ws")) + path
            line = Line(stack.enter_context(connect(url, proxy=None, max_queue=None, **options)))
            if "realtime" in path:
                line.greeting = line.receive()
            return line

        yield dial


def joined(events):
    return "".join(event.get("delta", "") for event in events)


def test_the_official_client_with_turn_detection_at_24_khz(server):
    with server.client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        SessionCreatedEvent.model_validate(connection.recv().to_dict())
        heard = {
            "format": {"type": "audio/pcm", "rate": 24000},
            "transcription": {"model": "whisper-1", "language": "en", "keywords": ["kitchen"]},
            "turn_detection": {"type": "server_vad", "silence_duration_ms": 600},
        }
        connection.session.update(session={"type": "transcription", "audio": {"input": heard}})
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
    assert "Traceback" not in server.log.read_text()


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


def test_sessions_share_the_engine_with_files_and_outlast_it(server, dial):
    def session(line):
        line.speak(pcm(long_speech(5)), 1 << 20)
        line.until("delta")
        return line

    lines = [dial(server) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Line.update, lines))
        file = pool.submit(post, server)
        list(pool.map(session, lines))
        server.engine().kill()
        for events in pool.map(Line.commit, lines):
            assert events[-1]["transcript"].endswith(joined(events))
            assert [w for w in words(events[-1]["transcript"]) if w in ("river", "door", "kitchen")] == [
                "river",
                "door",
                "kitchen",
            ] * 5
        assert file.result().json()["text"] == DOOR.text


def test_a_reading_that_the_engine_refuses_ends_its_session(tmp_path, dial):
    with faulty_serving(tmp_path, "openai/whisper-tiny") as server:
        (tmp_path / "struck-segfault").touch()
        line = dial(server, "/ws")
        line.ask('OPTIONS:{"seed": 1004, "chunk_ms": 5000}')
        line.ask("START")
        line.ask(pcm(samples_of(RIVER)[:24000]))
        assert "died on it" in line.ask("COMMIT")["error"]
        with pytest.raises(ConnectionClosed, match="1008"):
            line.ask("STOP")


def test_keys_limits_and_shutdown_cover_live_sessions(tmp_path, dial):
    flags = (
        "--api-key k,1 --max-live-sessions 2 --live-idle-timeout 3 --max-audio-seconds 20 --max-live-lag 0.2"
    )
    with faulty_serving(tmp_path, "openai/whisper-tiny", *flags.split()) as server:

        def enter():
            return dial(server, subprotocols=["realtime", "openai-insecure-api-key.k%2C1"])

        def last_words(line):
            events = []
            with suppress(ConnectionClosed):
                while True:
                    events.append(line.receive())
            return words(joined(events)), events[-1]["error"]["message"], line.socket.close_code

        for path in ("/v1/realtime", "/ws", "/"):
            with pytest.raises(InvalidStatus, match="403"):
                dial(server, path)
        idle, long = enter(), dial(server, additional_headers={"Authorization": "Bearer k,1"})
        assert "--max-live-sessions" in enter().greeting["error"]["message"]
        idle.speak(pcm(samples_of(DOOR), 24000))
        long.speak(pcm(long_speech(1), 24000) + bytes(48000 * 5), 10**7)
        assert last_words(idle) == (
            words(DOOR.text),
            "nothing has come for 3 seconds (--live-idle-timeout)",
            1008,
        )
        assert last_words(long)[:2] == (
            SAID,
            "the session has reached its limit of 20 seconds (--max-audio-seconds)",
        )

        (tmp_path / "gate").write_text("99")
        (last := enter()).speak(pcm(samples_of(DOOR), 24000), 10**7)

        def is_refused():
            with (newcomer := enter()).socket:
                return "--max-live-lag" in str(newcomer.greeting)

        wait_for(is_refused)
        server.process.terminate()
        (tmp_path / "gate").unlink()
        assert last_words(last) == (words(DOOR.text), "the server is shutting down", 1012)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen3-asr", "fun-asr-ctc"])
def test_the_audio_language_models_serve_sessions(saved, tmp_path, dial, name):
    with serving(tmp_path, saved(name)[0], "--quantization", "int8") as server:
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
