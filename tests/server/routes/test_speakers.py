"""Speakers in each reply, and FunASR's route and fields."""

import base64
from itertools import groupby

import pytest
from openai.types.audio import TranscriptionDiarized, TranscriptionTextSegmentEvent

from tests.server.running import post
from tests.spoken import DOOR, RIVER, dialogue, samples_of, wav_bytes

AUDIO = wav_bytes(dialogue())


def turns(speakers):
    return [speaker for speaker, _ in groupby(speakers)]


def data_url(audio):
    return f"data:audio/wav;base64,{base64.b64encode(audio).decode()}"


def asr(server, audio=AUDIO, **fields):
    return server.http.post("/asr", files={"file": ("a.wav", audio)}, data=fields).json()


def test_diarized_json_whole_and_streamed(server):
    request = {"model": "whisper-1", "file": ("a.wav", AUDIO), "response_format": "diarized_json"}
    reply = server.audio.transcriptions.create(**request, chunking_strategy="auto")
    reply = TranscriptionDiarized.model_validate(reply.to_dict())
    assert turns(segment.speaker for segment in reply.segments) == ["A", "B", "A"]
    assert "".join(segment.text for segment in reply.segments).strip() == reply.text
    events = server.audio.transcriptions.create(**request, stream=True)
    streamed = [
        TranscriptionTextSegmentEvent.model_validate(e.to_dict())
        for e in events
        if e.type.endswith("segment")
    ]
    assert [(e.id, e.speaker, e.text) for e in streamed] == [
        (s.id, s.speaker, s.text) for s in reply.segments
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_known_speaker_is_named_and_a_stranger_is_not(server, stream):
    reply = server.audio.transcriptions.create(
        model="gpt-4o-transcribe-diarize",
        file=("a.wav", AUDIO),
        response_format="diarized_json",
        known_speaker_names=["Smith, Ann"],
        known_speaker_references=[data_url(RIVER.path.read_bytes())],
        stream=stream,
    )
    segments = [event for event in reply if event.type.endswith("segment")] if stream else reply.segments
    assert turns(segment.speaker for segment in segments) == ["Smith, Ann", "B", "Smith, Ann"]


def test_a_known_speaker_who_is_absent_is_declared_and_lends_nobody_the_name(server):
    deeper = dialogue()[len(samples_of(RIVER)) : -len(samples_of(DOOR))]
    known = {"known_speaker_names": "A", "known_speaker_references": data_url(wav_bytes(deeper))}
    reply = post(server, response_format="diarized_json", **known).json()
    assert [segment["speaker"] for segment in reply["segments"]] == ["A'"]
    assert reply["warnings"] == ["no speaker sounds like 'A'"]


@pytest.mark.parametrize(
    ("names", "references", "others", "complaint"),
    [
        (["a"], [], {}, "same number"),
        (["a", "a"], [data_url(b"")] * 2, {}, "each different"),
        (["a"], ["ann.wav"], {}, "data URLs"),
        (["a"], [data_url(b"no audio")], {}, "the reference for 'a' cannot be used"),
        (["a"], [data_url(wav_bytes([0.0] * 32000))], {}, "too little speech"),
        (["a"], [data_url(b"")], {"channels": "separate"}, "cannot go with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_known_speakers_that_cannot_be_used_are_refused(server, names, references, others, complaint):
    fields = {"known_speaker_names[]": names, "known_speaker_references[]": references}
    error = post(server, **{"response_format": "diarized_json"} | fields | others).json()["error"]
    assert complaint in error["message"]
    assert error["param"].startswith("known_speaker")


def test_spk_labels_every_other_format(server):
    verbose = post(
        server, AUDIO, spk="true", response_format="verbose_json", timestamp_granularities="word"
    ).json()
    assert turns(segment["speaker"] for segment in verbose["segments"]) == ["SPK0", "SPK1", "SPK0"]
    assert [word for segment in verbose["segments"] for word in segment["words"]] == verbose["words"]
    assert verbose["task"] == "transcribe"
    assert "[Speaker B] " in post(server, AUDIO, spk="true", response_format="srt").text
    assert "<v Speaker B>" in post(server, AUDIO, spk="true", response_format="vtt").text


def test_names_and_replacements_reach_every_format_and_stay_text(server):
    fields = {"speaker_names": "<b>Ann</b>,=Bob", "replacements": "kitchen=>galley"}
    reply = post(server, AUDIO, response_format="diarized_json", **fields).json()
    assert turns(segment["speaker"] for segment in reply["segments"]) == ["<b>Ann</b>", "=Bob", "<b>Ann</b>"]
    for name in ("json", "text", "verbose_json", "srt", "vtt", "tsv"):
        text = post(server, AUDIO, response_format=name, **fields).text
        assert ("galley" in text, "kitchen" in text) == (True, False)
        assert name not in ("srt", "vtt", "tsv") or ("Bob" in text and "\t=Bob" not in text)
        assert name not in ("srt", "vtt") or "<b>" not in text


@pytest.mark.parametrize(("bounds", "count"), [({"max_speakers": "1"}, 1), ({"min_speakers": "3"}, 3)])
def test_bounds_on_the_count_are_kept(server, bounds, count):
    assert len({segment["speaker"] for segment in asr(server, **bounds)["segments"]}) == count


def test_a_known_count_is_followed_or_else_declared(server):
    assert {segment["speaker"] for segment in asr(server, num_speakers="1")["segments"]} == {"SPK0"}
    reply = asr(server, DOOR.path.read_bytes(), num_speakers="9")
    assert reply["warnings"][-1].endswith("of the 9 speakers could be told apart")


def test_nobody_speaks(server):
    assert post(server, wav_bytes([0.0] * 16000), response_format="diarized_json").json()["segments"] == []


def test_funasrs_route(server):
    reply = asr(server, DOOR.path.read_bytes(), language="英文", hotwords="door,front")
    [segment] = reply["segments"]
    assert [word["word"] for word in segment["words"]] == reply["text"].split() == DOOR.text.split()
    assert reply["rtf"] == pytest.approx(reply["processing_time"] / reply["duration"])
    assert "speaker" not in segment
    segments = asr(server, spk="true", timestamp="false")["segments"]
    assert turns(segment["speaker"] for segment in segments) == ["SPK0", "SPK1", "SPK0"]
    assert "words" not in segments[0]


@pytest.mark.parametrize(("name", "value"), [("timestamp", "maybe"), ("stream", "true"), ("colour", "red")])
def test_funasrs_route_refuses_by_name(server, name, value):
    assert asr(server, **{name: value})["error"]["param"] == name
