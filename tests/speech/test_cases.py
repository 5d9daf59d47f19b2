"""Recordings that are hard in the ways that real ones are, on real weights."""

import re

import numpy as np
import pytest

from stapes.audio.decode import decode
from stapes.speech.options import make_options
from tests.shared_speech import manifest, needs_speech
from tests.speech.checks import final_answer
from tests.spoken import DOOR, KEYS, RIVER, samples_of, words

CASES = {row["audio"].name: row for row in manifest("cases/manifest.jsonl")}


def letters(text):
    return re.sub(r"\W", "", text).lower()


def transcript_of(llm, case):
    fields = {name.removesuffix("[]"): value for name, value in case["fields"].items()}
    options = {name: fields.get(name) for name in ("language", "languages", "prompt", "channels")}
    options["task"] = "translate" if case["route"].endswith("translations") else "transcribe"
    if not fields.get("stream"):
        return llm.transcribe(case["audio"], **options)

    async def last_event():
        with decode(case["audio"]) as recording:
            return [event async for event in llm._transcriber.stream(recording, make_options(**options))][-1]

    return llm._wait_for(last_event())


@needs_speech
@pytest.mark.parametrize(
    "size", ["base", *(pytest.param(size, marks=pytest.mark.slow) for size in ("small", "large-v3-turbo"))]
)
@pytest.mark.parametrize("name", CASES)
def test_a_real_recording_comes_out_right(shared_llm, size, name):
    if size == "large-v3-turbo" and CASES[name]["route"].endswith("translations"):
        pytest.skip("this checkpoint was not trained to translate")
    transcript, right = transcript_of(shared_llm(f"openai/whisper-{size}"), CASES[name]), CASES[name]["right"]
    text = letters(transcript.text)
    if (size, name) == ("base", "english_then_german.wav"):
        # Even the exact model gives "noch" a probability of one half here, so either word may come.
        text = text.replace("nochjeder", "nachjeder")
    assert [phrase for phrase in right.get("contains", []) if letters(phrase) not in text] == []
    assert [phrase for phrase in right.get("lacks", []) if letters(phrase) in text] == []
    if "word_starts" in right:
        opening, earliest, latest = right["word_starts"]
        assert (
            earliest
            <= next(w.start for w in transcript.words if letters(w.word).startswith(opening))
            <= latest
        )
    if "nothing_starts" in right:
        start, stop = right["nothing_starts"]
        assert [word for word in transcript.words if start <= word.start <= stop] == []
    if "segment_ends" in right:
        assert letters(transcript.segments[0].text).endswith(tuple(right["segment_ends"]))
    if "channel_lacks" in right:
        channel, *phrases = right["channel_lacks"]
        own = letters("".join(segment.text for segment in transcript.segments if segment.channel == channel))
        assert [phrase for phrase in phrases if letters(phrase) in own] == []


@needs_speech
@pytest.mark.parametrize(
    ("name", "languages"),
    [("english_then_german.wav", ["en", "de"]), ("greeting_then_spanish.flac", ["en", "es"])],
)
def test_live_audio_follows_a_change_of_language(base, name, languages):
    transcript = final_answer(list(base.streaming_generate(CASES[name]["audio"], chunk_ms=1000)))[
        "transcript"
    ]
    assert list(dict.fromkeys(segment.language for segment in transcript.segments)) == languages
    assert all(letters(phrase) in letters(transcript.text) for phrase in CASES[name]["right"]["contains"])


def test_no_word_lies_in_a_pause(tiny):
    door, pause = samples_of(DOOR), np.zeros(24000, np.float32)
    transcript = tiny.transcribe(np.concatenate([pause, door, pause, samples_of(KEYS)]))
    first, second = (segment.words for segment in transcript.segments)
    assert 1.5 <= first[0].start < first[-1].end <= 1.5 + len(door) / 16000
    assert second[0].start >= 3 + len(door) / 16000 - 0.02


def test_each_side_of_a_call_says_only_its_own_words(tiny):
    sides = np.zeros((2, len(samples_of(RIVER)) + len(samples_of(KEYS))), np.float32)
    sides[0, : len(samples_of(RIVER))], sides[1, -len(samples_of(KEYS)) :] = (
        samples_of(RIVER),
        samples_of(KEYS),
    )
    transcript = tiny.transcribe(sides + 0.02 * sides[::-1], channels="separate")
    said = [words("".join(s.text for s in transcript.segments if s.channel == channel)) for channel in (0, 1)]
    assert (said, transcript.warnings) == ([words(RIVER.text), words(KEYS.text)], [])


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("level", "warns"), [(0.002, False), (0.2, True)])
def test_only_loud_sound_that_is_skipped_gets_a_warning(tiny, level, warns, live):
    hum = level * np.sin(np.arange(6 * 16000) * 0.04, dtype=np.float32)
    samples = np.concatenate([samples_of(DOOR), hum, samples_of(KEYS)])
    if live:
        transcript = final_answer(list(tiny.streaming_generate(samples, chunk_ms=2000)))["transcript"]
    else:
        transcript = tiny.transcribe(samples)
    assert len(transcript.skipped) == 1
    assert ["loud sound was skipped" in warning for warning in transcript.warnings] == (
        [True] if warns else []
    )
