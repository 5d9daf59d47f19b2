"""Options are read as they were meant, or refused."""

import numpy as np
import pytest

from stapes import InvalidRequestError, SamplingParams
from stapes.audio.decode import from_array
from stapes.speech.live.options import make_live_options
from stapes.speech.options import make_options

TERMS = ("Stapes", "Zürich", "New York")
NUMBERS = [
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "length_penalty"),
    *("audio_track", "num_speakers", "beam_size", "max_completion_tokens"),
    *("vad_threshold", "vad_padding_ms", "vad_silence_ms"),
]


def terms_of(hotwords):
    return tuple(hotword.text for hotword in make_options(hotwords=hotwords).hotwords)


def refusal(function=make_options, **options):
    with pytest.raises(InvalidRequestError) as caught:
        function(**options)
    assert caught.value.param in options
    return str(caught.value)


@pytest.mark.parametrize("name", NUMBERS)
def test_a_boolean_is_no_number(name):
    make_options(**{name: 1})
    for value in (True, False, np.True_):
        assert "number" in refusal(**{name: value})


def test_a_boolean_is_no_number_for_live_or_bare_audio():
    assert "number" in refusal(make_live_options, vad_padding_ms=True)
    with pytest.raises(InvalidRequestError, match="whole number, not True"):
        from_array(np.zeros(100), True)


@pytest.mark.parametrize(
    "saved",
    [
        "Stapes, Zürich, New York",
        "\ufeffStapes\r\nZürich\r\nNew York\r\n",
        "Stapes\rZürich\rNew York",
        "Stapes\tZürich\t\r\nNew\xa0York\t\t\r\n",
        '\ufeff"Stapes";"Zürich"\r\n"New York";\r\n',
        ["\ufeffStapes\r\n", "Zürich\r\n", "New York"],
        ["Stapes\r\nZürich\r\nNew York"],
    ],
)
def test_a_hotword_list_as_people_save_it(saved):
    assert terms_of(saved) == TERMS


def test_a_hotword_may_hold_a_comma():
    assert terms_of('"Smith, John",1,000 Islands,"7"" vinyl"') == (
        "Smith, John",
        "1,000 Islands",
        '7" vinyl',
    )
    assert terms_of(["Smith, John"]) == ("Smith, John",)


@pytest.mark.parametrize(
    ("saved_as", "read_as", "errors"),
    [
        ("utf-16", "utf-8", "replace"),
        ("utf-16-le", "latin-1", "strict"),
        ("utf-8-sig", "cp1252", "strict"),
        ("cp1252", "utf-8", "surrogateescape"),  # as an argument on the command line
    ],
)
def test_a_hotword_list_in_the_wrong_encoding_is_refused_with_the_cause(saved_as, read_as, errors):
    assert "save that as UTF-8" in refusal(hotwords="\n".join(TERMS).encode(saved_as).decode(read_as, errors))


def test_a_prompt_loses_its_byte_order_mark():
    assert make_options(prompt="\ufeffDear all,").prompt == "Dear all,"


@pytest.mark.parametrize("given", ["en,de", "en de", ["en,de"], ["English", "de-AT"]])
def test_several_languages_are_several_candidates(given):
    assert make_options(languages=given).languages == ("en", "de")


def test_language_takes_only_one():
    assert "give candidates as languages" in refusal(language="en,de")
    assert make_options(language="pt BR").languages == ("pt",)


def test_a_live_session_has_no_tracks():
    assert "cannot honour audio_track" in refusal(make_live_options, audio_track=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", np.nan),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", 1.5),
        ("seed", 2**63),
        ("repetition_penalty", 0),
    ],
)
@pytest.mark.parametrize("function", [make_options, SamplingParams])
def test_a_senseless_sampling_value_is_refused_by_name(function, name, value):
    assert name in refusal(function, **{name: value})


@pytest.mark.parametrize(
    "given",
    [
        "Stapes:2, New York, incus:0.5",
        ["Stapes: 2", "New York", "incus :.5"],
        {"Stapes": 2, "New York": 1, "incus": 0.5},
        '{"Stapes": 2, "New York": 1, "incus": 0.5}',
        "\ufeffterm,weight\r\nStapes,2\r\nNew York,\r\nincus,0.5\r\n",
        "Stapes;2\nNew York;1\nincus;0,5",
        "Stapes\t2\nNew York\t1\n\nincus\t0.5",
        "Stapes 40\nNew York 20\nincus 10\n",
    ],
)
def test_weights_as_people_give_them(given):
    assert make_options(hotwords=given).hotwords == (("Stapes", 2), ("New York", 1), ("incus", 0.5))


@pytest.mark.parametrize(
    "terms",
    [("10:30", "John 3:16"), ("Windows 10", "Audi 80"), ("iPhone 15", "小米 14"), ("re:invent", "C++")],
)
def test_a_number_that_belongs_to_its_term_is_no_weight(terms):
    assert make_options(hotwords="\n".join(terms)).hotwords == tuple((term, 1) for term in terms)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"hotwords": "Stapes:0"}, "weight"),
        ({"hotwords": "Stapes:6"}, "at most 5"),
        ({"hotwords": {"Stapes": float("nan")}}, "a number"),
        ({"hotwords": "x" * 201}, "200 characters"),
        ({"hotwords": [f"term{i}" for i in range(10_001)]}, "10000 terms, not 10001"),
        ({"hotwords": [f"{i:0199}" for i in range(1010)]}, "200000 characters in all"),
        ({"replacements": "a"}, "wrong=>right"),
        ({"replacements": "a=>"}, "wrong=>right"),
        ({"replacements": "a=>b,a=>c"}, "two corrections"),
        ({"speaker_names": "Ann,,Carl"}, "empty name"),
        ({"min_speakers": 3, "max_speakers": 2}, "over max_speakers"),
        ({"num_speakers": 4, "max_speakers": 2}, "from min_speakers to max_speakers"),
        ({"max_speakers": 2, "spk": False}, "without spk"),
    ],
)
def test_terms_and_counts_that_cannot_be_honoured(fields, complaint):
    assert complaint in refusal(**fields)
