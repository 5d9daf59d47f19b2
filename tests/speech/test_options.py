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
    assert make_options(hotwords=saved).hotwords == TERMS


def test_a_hotword_may_hold_a_comma():
    assert make_options(hotwords='"Smith, John",1,000 Islands,"7"" vinyl"').hotwords == (
        "Smith, John",
        "1,000 Islands",
        '7" vinyl',
    )
    assert make_options(hotwords=["Smith, John"]).hotwords == ("Smith, John",)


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
