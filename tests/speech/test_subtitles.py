"""The shape and the times of subtitles, TSV, and saved transcripts. pysubs2 reads the subtitles back."""

import csv
import io
import json
import re
from itertools import accumulate

import pysubs2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.subtitles import UNAVOIDABLE, count_faults
from stapes import InvalidRequestError, render
from stapes.speech.saved import read_verbose_json

HARBOUR = (
    "Mr. Smith spoke at length about the harbour, its tides and its many small boats, and nobody in the "
    "room dared to stop him before the bell rang."
)


def segment(text, start, end, **keys):
    """Each word, or each character of a text without spaces, takes the same time."""
    parts = (
        text.split()
        if " " in text or text.isascii()
        else re.findall(r".[、。\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*", text)
    )
    step = (end - start) / len(parts)
    words = [
        {"word": part, "start": start + i * step, "end": start + (i + 1) * step}
        for i, part in enumerate(parts)
    ]
    return {"text": text, "start": start, "end": end, "words": words, **keys}


def saved(*segments, duration=60, language="en", **keys):
    return read_verbose_json(
        json.dumps({"segments": segments, "duration": duration, "language": language, **keys})
    )


def cues(transcript, name="srt", **options):
    file = pysubs2.SSAFile.from_string(render(transcript, name, **options), format_=name)
    return [(cue.start, cue.end, cue.text.replace(r"\N", "\n")) for cue in file]


def texts(transcript, **options):
    return [text for *_, text in cues(transcript, **options)]


def test_cues_break_at_clauses_and_lines_are_even():
    assert texts(saved(segment(HARBOUR, 0, 9))) == [
        "Mr. Smith spoke at length\nabout the harbour,",
        "its tides and its many small boats,",
        "and nobody in the room dared\nto stop him before the bell rang.",
    ]


def test_the_label_counts_in_its_line():
    sentence = "This sentence has exactly forty columns."
    assert texts(saved(segment(sentence, 0, 3))) == [sentence]
    labelled = saved(segment(sentence, 0, 3, speaker="SPK1"))
    assert texts(labelled) == ["[Speaker B] This sentence\nhas exactly forty columns."]
    assert "\n<v Speaker B>This sentence\nhas exactly" in render(labelled, "vtt")


def test_a_label_may_take_a_narrow_line_by_itself():
    transcript = saved(segment("Unquestionably", 0, 3, speaker="SPK0"))
    assert texts(transcript, max_line_width=16) == ["[Speaker A]\nUnquestionably"]
    assert render(transcript, "vtt", max_line_width=16).endswith("\n<v Speaker A>Unquestionably\n\n")


def test_a_word_after_a_pause_stays_with_its_sentence():
    assert texts(saved(segment("I went to the", 0, 1), segment(" shop.", 2.2, 2.6))) == [
        "I went to the shop."
    ]


def test_a_cue_uses_the_pause_after_it_and_then_the_one_before():
    fast, other = (
        segment("Thirty-four columns in one second.", 5, 6, speaker="SPK0"),
        segment(" No.", 7, 8, speaker="SPK1"),
    )
    assert cues(saved(fast), max_chars_per_second=10)[0][:2] == (5000, 9600)
    assert cues(saved(fast, other), max_chars_per_second=10)[0][:2] == (2400, 7000)


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("zh", ["今天", "天气", "我们", "公园", "散步", "看见", "许多", "朋友", "风筝。"]),
        ("ja", ["いつも", "学校へ", "新しい", "鉛筆を", "持って", "行きます。"]),
        ("th", ["มนุษย์", "สามารถ", "ท้องฟ้า", "โฆษณา", "ดอกไม้", "ทำไม"]),
    ],
)
@pytest.mark.parametrize("width", [10, 11, 13, 18])
def test_no_break_falls_inside_a_word_of_a_script_without_spaces(language, words, width):
    transcript = saved(segment("".join(words), 0, 5), language=language)
    lines = "\n".join(texts(transcript, max_line_width=width)).split("\n")
    assert ("".join(lines), len(lines) > 1) == ("".join(words), True)
    assert set(accumulate(map(len, lines))) <= set(accumulate(map(len, words)))


_WORDS = st.from_regex(r"[a-z]{1,7}[,.]?", fullmatch=True)
_TURNS = st.lists(
    st.tuples(
        st.lists(_WORDS, min_size=1, max_size=25), st.integers(0, 9), st.integers(0, 6), st.integers(0, 1)
    ),
    min_size=1,
    max_size=6,
)


@settings(max_examples=60)
@given(_TURNS, st.booleans(), st.integers(20, 60), st.integers(1, 3), st.sampled_from([0.5, 3, 7]))
def test_any_conversation_keeps_its_words_and_every_limit(turns, labelled, width, count, seconds):
    segments, now = [], 0
    for words, length, pause, speaker in turns:
        start = now + pause / 2
        now = start + length
        segments.append(
            segment(" " + " ".join(words), start, now, speaker=f"SPK{speaker}" if labelled else None)
        )
    transcript = saved(*segments, duration=now + 1)
    faults = count_faults(transcript, max_line_width=width, max_line_count=count, max_cue_seconds=seconds)
    assert set(faults) <= set(UNAVOIDABLE)


def test_only_the_cues_of_different_channels_overlap():
    transcript = saved(
        segment("One two.", 0, 3, channel=0),
        segment("Three.", 1, 2, channel=1),
        segment("Four.", 2.5, 4, channel=0),
    )
    assert [times for *times, _ in cues(transcript)] == [[0, 2500], [1000, 2059], [2500, 4000]]


def test_words_per_line():
    assert texts(saved(segment("a b c d e f", 0, 6)), max_words_per_line=2, max_line_count=1) == [
        "a b",
        "c d",
        "e f",
    ]


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_each_word_is_underlined_in_its_turn(name):
    assert cues(saved(segment("Close the door.", 1, 4)), name, highlight_words=True) == [
        (1000, 2000, r"{\u1}Close{\u0} the door."),
        (2000, 3000, r"Close {\u1}the{\u0} door."),
        (3000, 4000, r"Close the {\u1}door.{\u0}"),
    ]


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("srt", {"max_line_width": 0}, "max_line_width must be a whole number from 1"),
        ("srt", {"max_line_widht": 30}, "max_line_width"),
        ("tsv", {"highlight_words": True}, "highlight_words applies only to subtitles"),
    ],
)
def test_a_bad_option_is_refused(name, options, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        render(saved(), name, **options)


def test_tsv_has_whispers_columns_and_then_the_speaker():
    assert (
        render(saved(segment(" Yes,\tsir.\n", 0.5, 2)), "tsv") == "start\tend\ttext\n500\t2000\tYes, sir.\n"
    )
    assert render(saved(segment("No.", 0, 1, speaker="SPK1")), "tsv").endswith(
        "speaker\n0\t1000\tNo.\tSpeaker B\n"
    )


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-5 degrees", "@home", "\uff1d1", '"=1+1"', '"Hi', "a,=1", 'a;"=1"']
)
def test_no_cell_of_tsv_is_a_formula(text):
    table = render(saved(segment(text, 0, 1)), "tsv")
    for separator in "\t,;":
        _, row = csv.reader(io.StringIO(table.replace("\t", separator)), delimiter=separator)
        assert row[2:] == ["'" + text if text[0] in "=+-@\uff1d" else text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "language"), [(HARBOUR + " Quoi ? Non.", "en"), ("我们用Python。今天天气很好。", "zh")]
)
def test_a_saved_transcript_gives_every_format_as_the_first_did(run, text, language, encoding):
    first = run(lambda _: text, 12, language=language).transcript
    again = read_verbose_json(render(first, "verbose_json", ["word"]).encode(encoding))
    for name in ("text", "json", "verbose_json", "srt", "vtt", "tsv"):
        assert render(again, name, ["word"]) == render(first, name, ["word"])


def test_corrected_text_wins_and_the_other_words_keep_their_times():
    transcript = saved(segment("Ask doctor oaken for today.", 0, 5) | {"text": "Ask doctor Okafor today."})
    assert [(word.word, word.start, word.end) for word in transcript.words] == [
        ("Ask", 0, 1),
        (" doctor", 1, 2),
        (" Okafor", 2, 4),
        (" today.", 4, 5),
    ]


def test_openais_own_layout_is_read():
    words = [{"word": "Yes", "start": 1, "end": 2}, {"word": "sir", "start": 3, "end": 4}]
    transcript = saved({"text": " Yes, sir.", "start": 0, "end": 5}, words=words, language="english")
    assert (transcript.language, transcript.warnings, cues(transcript)) == (
        "en",
        [],
        [(1000, 4000, "Yes, sir.")],
    )


@pytest.mark.parametrize(
    ("keys", "warning"), [({"text": "Other."}, "`text` differs"), ({}, "times within them are estimated")]
)
def test_what_could_not_be_honoured_is_declared(keys, warning):
    assert warning in saved({"text": "Yes, sir.", "start": 0, "end": 5}, **keys).warnings[0]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\xff\x00\x01", "not valid JSON"),
        (b'{"text": "Hi"}', "save the transcript in the format verbose_json"),
        (b'{"segments": [{"text": "Hi", "start": 2, "end": 1}]}', "start of 2.0 after its end"),
        (b'{"segments": [{"text": "Hi", "start": NaN, "end": 1}]}', "segments.start must be a number"),
    ],
)
def test_a_file_that_is_no_transcript_is_refused(data, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        read_verbose_json(data)
