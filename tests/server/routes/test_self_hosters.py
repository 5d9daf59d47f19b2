"""Bazarr's requests, and Home Assistant's through the `wyoming` package's own client."""

import asyncio
import json

import numpy as np
import pysubs2
import pytest
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.ping import Ping

from stapes.server.launcher import bind
from stapes.server.routes.wyoming import serving_wyoming
from tests.server.realtime_client import pcm, pieces
from tests.spoken import DOOR, RIVER, dialogue, samples_of, wav_bytes, words

RAW = pcm(samples_of(DOOR))


def ask(server, route, audio, **query):
    return server.http.post(route, params=query, files={"audio_file": audio})


@pytest.mark.parametrize("audio", [RAW, RAW + b"\0", DOOR.path.read_bytes()], ids=["raw", "odd", "wav"])
def test_bazarr_detects_the_language_and_gets_subtitles(server, audio):
    found = ask(server, "/detect-language", audio, encode="false", video_file="/tv/a b.mkv").json()
    assert (found["detected_language"], found["language_code"]) == ("english", "en")
    assert 0.5 < found["confidence"] <= 1
    query = {"task": "transcribe", "language": "en", "output": "srt", "encode": "false", "video_file": ""}
    [cue] = pysubs2.SSAFile.from_string(ask(server, "/asr", audio, **query).text)
    assert cue.plaintext == DOOR.text


def test_silence_has_no_language(server):
    assert ask(server, "/detect-language", bytes(64000), encode="false").json()["language_code"] == "und"


def test_the_webservices_formats_and_options(server):
    audio = wav_bytes(dialogue())
    assert ask(server, "/asr", audio).text.splitlines()[-1] == DOOR.text
    options = {"word_timestamps": True, "diarize": True, "max_speakers": 2, "initial_prompt": "A story."}
    reply = ask(server, "/asr", audio, output="json", vad_filter="False", **options).json()
    assert (reply["language"], {segment["speaker"] for segment in reply["segments"]}) == (
        "en",
        {"SPK0", "SPK1"},
    )
    assert [word["word"] for word in reply["segments"][-1]["words"]] == DOOR.text.split()
    assert ask(server, "/asr", audio, output="json", task="translate").json()["task"] == "translate"
    assert ask(server, "/asr", audio, output="vtt", word_timestamps=True).text.startswith("WEBVTT")


@pytest.mark.parametrize(
    ("route", "audio", "query", "param"),
    [
        ("/asr", RAW, {"output": "docx"}, "output"),
        ("/asr", RAW, {}, "file"),
        ("/asr", b"", {"encode": "false"}, "file"),
        ("/detect-language", RAW, {"colour": "red"}, "colour"),
    ],
    ids=["format", "raw without saying so", "empty", "unknown"],
)
def test_the_webservice_refuses_by_name(server, route, audio, query, param):
    assert ask(server, route, audio, **query).json()["error"]["param"] == param


@pytest.fixture
def wyoming(server):
    """Sends events, and gives the answers up to the one of type `until`, or up to the hang-up."""
    listener = bind("127.0.0.1", 0)
    address = listener.getsockname()

    async def talk(messages, until):
        async with AsyncTcpClient(*address) as client:
            for message in messages:
                if isinstance(message, bytes):
                    client._writer.write(message)
                else:
                    await client.write_event(message if isinstance(message, Event) else message.event())
            answers = []
            while [answer.type for answer in answers].count(until[0]) < len(until):
                if not (answer := await client.read_event()):
                    break
                answers.append(answer)
            return answers

    with server._portal.wrap_async_context_manager(serving_wyoming(listener, server._state)):
        yield lambda *messages, until=("hang-up",): asyncio.run(asyncio.wait_for(talk(messages, until), 120))


def command(clip, rate=16000, channels=1):
    data = np.frombuffer(pcm(samples_of(clip), rate), "<i2").repeat(channels).tobytes()
    chunks = (AudioChunk(rate, 2, channels, piece) for piece in pieces(data, 2048))
    return [AudioStart(rate, 2, channels), *chunks, AudioStop()]


def test_home_assistant_finds_the_service(wyoming):
    pong, info = wyoming(Ping("a"), Event("unheard-of"), Describe(), until=["info"])
    [program] = Info.from_event(info).asr
    assert (pong.data["text"], program.installed, program.supports_transcript_streaming) == ("a", True, True)
    assert {"en", "de", "nb"} <= set(program.models[0].languages)


def test_a_commands_context_comes_back_and_what_has_no_effect_is_logged(wyoming, caplog):
    caplog.set_level("INFO", "stapes")
    request = Transcribe(context={"turn": 2}, vad_sensitivity="relaxed", transcript_names=["lamp", "a\0"])
    answers = wyoming(request, AudioStop(), until=["transcript"])
    assert [answer.data["context"] for answer in answers] == [{"turn": 2}] * 2
    assert "vad_sensitivity has no effect" in caplog.text
    assert "1 of a Wyoming client's names" in caplog.text


def test_commands_are_transcribed_one_after_another_and_streamed(wyoming):
    first = [
        Transcribe(language="en-US", transcript_names=["front door", "Scene: 10", "\ufffd"]),
        *command(DOOR),
    ]
    answers = wyoming(*first, *command(RIVER, 48000, 2), AudioStop(), until=["transcript-stop"] * 3)
    texts = [answer.data["text"] for answer in answers if answer.type == "transcript"]
    assert list(map(words, texts)) == [words(DOOR.text), words(RIVER.text), []]
    kinds = [answer.type for answer in answers]
    assert [*dict.fromkeys(kinds)] == [
        "transcript-start",
        "transcript-chunk",
        "transcript",
        "transcript-stop",
    ]
    assert answers[kinds.index("transcript") - 1].data["text"] == texts[0]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([Transcribe(language="klingon"), AudioStart(16000, 2, 1)], "klingon"),
        ([Transcribe(name="absent"), AudioStart(16000, 2, 1)], "not served"),
        ([AudioChunk(16000, 2, 1, b"odd")], "whole samples"),
        ([AudioChunk(0, 2, 1, b"ab")], "rate"),
        ([Event("audio-chunk")], "not valid Wyoming"),
        ([b"[]\n"], "not valid Wyoming"),
        ([json.dumps({"type": "audio-chunk", "payload_length": 1 << 40}).encode() + b"\n"], "in chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_told_and_ends_the_connection(wyoming, messages, complaint):
    assert complaint in wyoming(*messages)[-1].data["text"]
