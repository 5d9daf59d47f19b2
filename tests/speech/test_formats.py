"""Words, sentences and subtitles. FFmpeg reads the subtitles back."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes import render
from stapes.speech.words import split_words
from tests.speech.checks import cues
from tests.speech.scripted import clock

SPEECH = (
    "Mr. Smith spoke at length about the harbour, its tides and its many small boats, and nobody in the "
    "room dared to stop him before the bell rang. Then he left. Why?"
)


@pytest.fixture(scope="module")
def transcript_of(run):
    def transcript_of(script, seconds, **options):
        return run(lambda _: script, clock(seconds, []), vad_filter=False, **options).transcript

    return transcript_of


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ([" He", " said", ",", ' "', "don", "'t", '."', ""], [" He", " said,", ' "don\'t."']),
        ([" Quoi", " ?", " «", " Non", " »"], [" Quoi ?", " « Non »"]),
        (["我", "们用", "Py", "thon", "。", "「", "好", "」"], ["我", "们用", "Python。", "「好」"]),
        (["ก", "ิ", "น"], ["กิ", "น"]),
        ([" का", "म", " कर", "ो", "।"], [" काम", " करो।"]),
        ([" ..."], [" ..."]),
        ([""], []),
    ],
)
def test_words(tokens, words):
    assert [word.text for word in split_words([token.encode() for token in tokens])] == words


@given(st.lists(st.binary(max_size=3) | st.text(" a.你", max_size=2).map(str.encode)))
def test_words_hold_all_of_the_text(tokens):
    words = split_words(tokens)
    assert "".join(word.text for word in words) == b"".join(tokens).decode(errors="ignore")
    assert all(word.first < word.spoken_stop <= word.stop for word in words)
    assert all(before.stop == after.first for before, after in pairwise(words))


def test_segments_are_sentences(transcript_of):
    body = json.loads(render(transcript_of(SPEECH, 12), "verbose_json"))
    assert [(s["id"], s["text"][:9]) for s in body["segments"]] == [
        (0, "Mr. Smith"),
        (1, " Then he "),
        (2, " Why?"),
    ]


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_cues_are_readable_and_hold_every_word(transcript_of, name):
    found = cues(render(transcript_of(SPEECH, 12), name))
    assert " ".join(text for *_, text in found).split() == SPEECH.split()
    assert all(text.count("\n") <= 1 and max(map(len, text.split("\n"))) <= 42 for *_, text in found)
    assert all(end - start <= 7000 for start, end, _ in found)
    assert found[0][2].endswith(",")


def test_a_sentence_too_brief_to_read_shares_the_next_cue(transcript_of):
    script = [(" No.", 0, 3000), (" Go on.", 4000, 20000), (" Stop.", 48000, 50000)]
    first, second = cues(render(transcript_of(script, 5), "srt"))
    assert (first[2], second) == ("No. Go on.", (3000, 4000, "Stop."))


def test_wide_characters_count_double(transcript_of):
    found = cues(
        render(
            transcript_of(
                "今天天气很好我们去公园散步看见许多小朋友在草地上放风筝还有老人在湖边下棋旁边的树上开满了花",
                6,
                language="zh",
            ),
            "srt",
        )
    )
    assert max(len(line) for *_, text in found for line in text.split("\n")) <= 21


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 3) | st.integers(0, 80000), min_size=2, max_size=20),
    st.sampled_from(["srt", "vtt"]),
)
def test_cues_have_length_and_do_not_overlap_whatever_the_times(transcript_of, times, name):
    times = sorted(times)
    script = [(f" W{i}.", start, stop) for i, (start, stop) in enumerate(pairwise(times))]
    found = cues(render(transcript_of(script, 5), name))
    assert " ".join(text for *_, text in found).split() == [text.strip() for text, *_ in script]
    assert all(start < end <= 5000 for start, end, _ in found)
    assert all(before[1] <= after[0] for before, after in pairwise(found))


def test_markup_in_the_text_stays_text(transcript_of):
    transcript = transcript_of("<b>x</b> {\\an8} a&b\n\n7\n0 --> 1", 3)
    [(*_, srt)], [(*_, vtt)] = (cues(render(transcript, name)) for name in ("srt", "vtt"))
    assert vtt == "&lt;b&gt;x&lt;/b&gt; {\\an8} a&amp;b 7 0 --&gt; 1"
    assert srt.replace("\u2060", "") == "<b>x</b> {\\an8} a&b 7 0 --> 1"
    assert not any(markup in srt for markup in ("<b", "</", "{\\", "-->"))


def test_an_empty_transcript_in_every_format(transcript_of):
    empty = transcript_of("", 2)
    assert [render(empty, name) for name in ("text", "srt", "vtt")] == ["\n", "", "WEBVTT\n\n"]
    assert (
        json.loads(render(empty, "verbose_json", ["word"])).items()
        >= {"text": "", "segments": [], "words": [], "duration": 2}.items()
    )
