"""Every response format and transcription field, through the official client where it has them."""

import json

import numpy as np
import pytest
from openai.types.audio import (
    Transcription,
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)

from tests.audio.media import wav
from tests.server.running import post
from tests.speech.checks import cues
from tests.spoken import DOOR, KEYS, RIVER, samples_of, wav_bytes, words

SILENCE = np.zeros(5 * 16000, np.float32)
TWO_SENTENCES = ("a.wav", wav_bytes(np.concatenate([samples_of(DOOR), SILENCE, samples_of(KEYS)])))
DOOR_SECONDS = len(samples_of(DOOR)) / 16000


def create(server, file=TWO_SENTENCES, **fields):
    return server.audio.transcriptions.create(model="whisper-1", file=file, **fields)


def checked(kind, reply):
    """The client builds its replies without looking at them."""
    return kind.model_validate(reply.to_dict())


def test_verbose_json_has_times_on_the_original_timeline(server):
    reply = create(server, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    reply = checked(TranscriptionVerbose, reply)
    first, second = reply.segments
    assert (reply.language, first.id, second.id) == ("en", 0, 1)
    assert (first.text, second.text) == (f" {DOOR.text}", f" {KEYS.text}")
    assert (first.end, second.start) == pytest.approx((DOOR_SECONDS, DOOR_SECONDS + 5), abs=0.5)
    assert second.end <= reply.duration
    assert 0 < first.no_speech_prob < 0.2
    assert " ".join(word.word for word in reply.words) == reply.text
    assert all(0 < word.probability <= 1 for word in reply.words)
    [skipped] = reply.skipped
    assert first.end <= skipped["start"] < skipped["end"] <= second.start
    assert create(server, response_format="verbose_json").words is None


@pytest.mark.parametrize(("name", "opening"), [("srt", "1\n00:00:00,"), ("vtt", "WEBVTT\n\n00:00:00.")])
def test_subtitles(server, name, opening):
    reply = create(server, response_format=name)
    assert reply.startswith(opening)
    assert reply.count(" --> ") == 2
    assert words(reply.removeprefix("WEBVTT")) == words(f"{DOOR.text} {KEYS.text}")
    assert "x-stapes-warnings" not in post(server, TWO_SENTENCES[1], response_format=name).headers
    assert "skipped" in post(server, wav_bytes(SILENCE), response_format=name).headers["x-stapes-warnings"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about translations
def test_translations_take_the_same_formats(server):
    reply = server.audio.translations.create(
        model="whisper-1", file=DOOR.path, response_format="verbose_json"
    )
    assert words(checked(TranslationVerbose, reply).segments[0].text) == words(DOOR.text)


def test_logprobs_whole_and_streamed(server):
    whole = checked(Transcription, create(server, include=["logprobs"]))
    assert "".join(entry.token for entry in whole.logprobs).strip() == whole.text
    assert all(bytes(map(int, e.bytes)).decode() == e.token and e.logprob <= 0 for e in whole.logprobs)
    *deltas, done = create(server, include=["logprobs"], stream=True)
    streamed = [entry for delta in deltas for entry in checked(TranscriptionTextDeltaEvent, delta).logprobs]
    assert [(e.token, e.logprob) for e in streamed] == [(e.token, e.logprob) for e in whole.logprobs]
    assert len(checked(TranscriptionTextDoneEvent, done).logprobs) == len(streamed)


@pytest.mark.parametrize("name", ["json", "verbose_json", "text", "srt", "vtt"])
def test_silence_gives_nothing_straight_after_speech(server, name):
    create(server, DOOR.path)
    reply = create(server, ("a.wav", wav_bytes(SILENCE)), response_format=name)
    if name == "verbose_json":
        assert (checked(TranscriptionVerbose, reply).duration, reply.segments) == (5, [])
    assert getattr(reply, "text", reply).removeprefix("WEBVTT").strip() == ""


def test_each_side_of_a_call(server):
    left = np.concatenate([samples_of(DOOR), SILENCE, samples_of(DOOR)])
    right = np.zeros_like(left)
    right[52000:][: len(samples_of(KEYS))] = samples_of(KEYS)
    call = wav(np.stack([left, right], 1) * 32767)
    reply = post(server, call, channels="separate").json()
    turns = [(0, DOOR.text), (1, KEYS.text), (0, DOOR.text)]
    assert [(segment["channel"], segment["text"].strip()) for segment in reply["segments"]] == turns
    assert reply["text"] == " ".join(text for _, text in turns)
    assert (reply["warnings"], {gap["channel"] for gap in reply["skipped"]}) == ([], {0, 1})
    one_side = wav(np.stack([left, np.zeros_like(left)], 1) * 32767)
    assert post(server, one_side, channels="separate").json()["warnings"][0].startswith("channel 1: ")
    assert post(server, call, channels="separate", response_format="text").text.splitlines() == [
        f"Channel {channel}: {text}" for channel, text in turns
    ]
    vtt = post(server, call, channels="separate", response_format="vtt").text
    voiced = [text.partition("<v Channel 1>")[2] for *_, text in cues(vtt)]
    assert " ".join(voiced).split() == KEYS.text.split()
    diarized = post(server, call, channels="separate", response_format="diarized_json").json()
    assert [segment["speaker"] for segment in diarized["segments"]] == ["A", "B", "A"]
    *deltas, _ = create(server, ("a.wav", call), stream=True, extra_body={"channels": "separate"})
    assert "".join(event.delta for event in deltas) == reply["text"]


def test_the_speech_filter_under_each_of_its_names(server):
    def skips(reply):
        return [gap["end"] - gap["start"] for gap in reply.to_dict().get("skipped", [])]

    [usual] = skips(create(server, chunking_strategy="auto"))
    assert skips(
        create(server, chunking_strategy={"type": "server_vad", "prefix_padding_ms": 1000})
    ) == pytest.approx([usual - 1.2])
    assert skips(create(server, chunking_strategy={"type": "server_vad", "silence_duration_ms": 9000})) == []
    assert skips(
        create(server, extra_body={"chunking_strategy": json.dumps({"prefix_padding_ms": 1500})})
    ) == pytest.approx([usual - 2.2])
    assert skips(create(server, extra_body={"vad_filter": False})) == []


def test_keywords_and_hotwords_both_reach_the_model(server):
    keywords = ["Kitchen Table", "Keys"]
    by_keywords = create(server, KEYS.path, keywords=keywords, response_format="verbose_json")
    by_hotwords = create(
        server, KEYS.path, extra_body={"hotwords": ", ".join(keywords)}, response_format="verbose_json"
    )
    assert (
        by_keywords.segments
        == by_hotwords.segments
        != create(server, KEYS.path, response_format="verbose_json").segments
    )
    assert words(by_keywords.text) == words(KEYS.text)


def test_candidate_languages(server):
    assert create(server, DOOR.path, languages=["German", "en-GB"]).languages[0].code == "en"
    assert create(server, DOOR.path, languages=["de", "fr"]).languages[0].code in ("de", "fr")


def test_beam_search_under_vllms_names_and_ours(server):
    audio = RIVER.path.read_bytes()
    reply = post(server, audio, use_beam_search="true", n="3", length_penalty="0.8").json()
    assert reply == post(server, audio, beam_size="3", length_penalty="0.8").json()
    assert words(reply["text"])[:8] == words(RIVER.text)[:8]


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("response_format", {"response_format": "srt", "stream": "true"}),
        ("include", {"include[]": "logprobs", "response_format": "srt"}),
        ("include", {"include[]": "speakers"}),
        ("timestamp_granularities", {"timestamp_granularities[]": "word", "response_format": "text"}),
        ("timestamp_granularities", {"timestamp_granularities[]": "letter"}),
        ("languages", {"languages[]": ["en", "Klingon"]}),
        ("languages", {"languages[]": "en", "language": "en"}),
        ("spk", {"spk": "true", "channels": "separate"}),
        ("spk", {"spk": "false", "response_format": "diarized_json"}),
        ("num_speakers", {"spk": "false", "num_speakers": "2"}),
        ("n", {"use_beam_search": "true", "n": "99"}),
        ("n", {"use_beam_search": "true", "n": "2", "beam_size": "3"}),
        ("beam_size", {"use_beam_search": "false", "beam_size": "3"}),
    ],
)
def test_fields_that_do_not_go_together(server, param, fields):
    error = post(server, **fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param)


def test_subtitles_take_their_options_wherever_they_appear(server):
    fields = {"max_words_per_line": "3", "max_line_count": "1"}
    srt = post(server, response_format="srt", **fields).text
    assert [len(text.split()) <= 3 for *_, text in cues(srt)] == [True, True]
    assert post(server, include="srt", **fields).json()["srt"] == srt
    assert post(server, **fields).json()["error"]["param"] == "max_line_count"


def test_tsv(server):
    reply = post(server, response_format="tsv")
    assert reply.headers["content-type"] == "text/tab-separated-values; charset=utf-8"
    assert [line.split("\t")[2] for line in reply.text.splitlines()] == ["text", DOOR.text]
