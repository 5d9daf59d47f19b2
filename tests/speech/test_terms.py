"""Replacements, and hotwords with real models."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.hotwords import missed_rare_words, read_rows, transcribe, word_error_rate
from stapes.speech.saved import read_verbose_json
from stapes.speech.terms.replacements import Corrections, StreamCorrector, corrected
from tests.shared_speech import SPEECH, needs_speech
from tests.spoken import DOOR, KEYS, samples_of


def spoken(*segments):
    """A transcript in which each word takes a second."""
    rows, start = [], 0
    for text in segments:
        parts = text.split() if text.isascii() else text
        words = [{"word": word, "start": start + i, "end": start + i + 1} for i, word in enumerate(parts)]
        rows.append(
            {"text": f" {text}", "start": start, "end": (start := start + len(words)), "words": words}
        )
    return read_verbose_json(json.dumps({"segments": rows, "duration": start}))


@pytest.mark.parametrize(
    ("text", "pairs", "wanted"),
    [
        ("Ann, Anna and Ann's ann.", {"Ann": "Anne"}, "Anne, Anna and Anne's ann."),
        ("Don don't", {"don": "x", "t": "x"}, "Don don't"),
        ("3 or 3.5 or 3.", {"3": "three"}, "three or 3.5 or three."),
        ("new york is new", {"new": "old", "new york": "NYC"}, "NYC is old"),
        ("a b", {"a": "b", "b": "a"}, "b a"),
        ("see (a.b) axb", {"a.b": r"\1 $&"}, r"see (\1 $&) axb"),
        ("我在背景工作", {"背景": "北京"}, "我在北京工作"),
    ],
)
def test_whole_words_are_replaced_once_and_exactly(text, pairs, wanted):
    result = corrected(spoken(text), Corrections([*pairs.items()]))
    assert result.text == result.segments[0].text.strip() == wanted


def test_the_new_words_take_the_time_of_the_old_ones_also_across_segments():
    pairs = [("stay peas", "Stapes"), ("NY", "New Oak")]
    result = corrected(spoken("Try stay", "peas, in NY now"), Corrections(pairs))
    assert [[(w.word, w.start, w.end) for w in segment.words] for segment in result.segments] == [
        [(" Try", 0, 1), (" Stapes,", 1, 3)],
        [(" in", 3, 4), (" New", 4, 4.5), (" Oak", 4.5, 5), (" now", 5, 6)],
    ]


PHRASES = st.lists(st.sampled_from(["a", "ab", "b", "a,", "3", "3.5", "n't"]), min_size=1, max_size=3).map(
    " ".join
)


@given(st.lists(PHRASES, min_size=1, max_size=4), st.dictionaries(PHRASES, PHRASES), st.integers(1, 5))
def test_a_stream_and_the_words_agree_with_the_plain_text(segments, pairs, step):
    transcript, corrections = spoken(*segments), Corrections([*pairs.items()])
    result, stream = corrected(transcript, corrections), StreamCorrector(corrections)
    parts = [stream.add(part)[0] for part in re.findall(f".{{1,{step}}}", transcript.text)]
    assert "".join(parts) + stream.add("", ended=True)[0] == result.text
    assert "".join(word.word for word in result.words).strip() == result.text
    times = [time for word in result.words for time in (word.start, word.end)]
    assert (times, times[-1]) == (sorted(times), transcript.duration)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_hotword_gets_its_spelling_and_unspoken_ones_change_nothing(base, beam_size):
    others = [f"Zq{a}{b}" for a in "aeiou" for b in "bcdfgh"]
    plain = base.transcribe(samples_of(KEYS), beam_size=beam_size)
    assert base.transcribe(samples_of(KEYS), hotwords=others, beam_size=beam_size).text == plain.text
    boosted = base.transcribe(samples_of(KEYS), hotwords=["Kitchin:3", *others], beam_size=beam_size)
    assert boosted.text.partition("Kitchin")[2] == plain.text.partition("kitchen")[2] != ""
    assert [w.start for w in boosted.words[-9:]] == pytest.approx(
        [w.start for w in plain.words[-9:]], abs=0.1
    )


def test_a_heavy_hotword_makes_no_loop(base):
    assert base.transcribe(samples_of(DOOR), hotwords="door:5").text.lower() == DOOR.text.lower()


@needs_speech
@pytest.mark.parametrize(
    ("model", "stride"),
    [("openai/whisper-base", 40), pytest.param("nvidia/parakeet-tdt-0.6b-v3", 10, marks=pytest.mark.slow)],
)
def test_lists_halve_the_missed_rare_words_and_lower_the_error_rate(shared_llm, model, stride):
    llm, rows = shared_llm(model), read_rows(SPEECH / "biasing" / "manifest.jsonl")[1::stride]
    plain, boosted = (transcribe(llm, rows, [row["hotwords"][:n] for row in rows]) for n in (0, None))
    assert missed_rare_words(rows, boosted) < missed_rare_words(rows, plain) / 2
    assert word_error_rate(rows, boosted) < word_error_rate(rows, plain)
