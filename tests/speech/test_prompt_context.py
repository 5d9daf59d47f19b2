"""Language, prompt, hotwords and earlier text."""

import pytest

from stapes.errors import InvalidRequestError
from stapes.models.files import ModelFiles
from stapes.models.prompt import Choice
from stapes.speech.options import make_options
from stapes.utils.languages import language_code
from tests.random_whisper import ID
from tests.speech.scripted import clock, counted


def choices(result):
    return [
        next((part.candidates for part in heard.request.prompt if isinstance(part, Choice)), None)
        for heard in result.heard
    ]


@pytest.mark.parametrize(
    ("seconds", "prompt", "detects"), [(5, "", [True]), (5, "Hello.", [True, False]), (31, "", [True, True])]
)
def test_language_is_detected_without_the_prompt_and_only_then_in_a_pass_of_its_own(
    run, seconds, prompt, detects
):
    result = run(audio=seconds, language="auto", prompt=prompt)
    assert result.language == "zh"
    assert [bool(candidates) for candidates in choices(result)] == detects
    assert result.heard[0].context == b""


@pytest.mark.parametrize("vad_filter", [True, False])
def test_language_is_detected_on_speech(run, vad_filter):
    result = run(audio=clock(100, [(40, 100)]), language=None, vad_filter=vad_filter)
    assert result.heard[0].is_speech.mean() > 0.95


def test_language_is_chosen_among_the_candidates(run):
    result = run(language=None, languages=["English", "de-AT"])
    assert (result.language, choices(result)) == ("de", [(ID["en"], ID["de"])])


@pytest.mark.parametrize("seconds", [5, 40])
def test_an_unsure_detection_is_declared(run, seconds):
    assert run(audio=seconds, language=None, engine={"language_logprob": -1}).warnings == [
        "the language was detected as zh with a probability of only 0.37; name it if you know it"
    ]


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("en", ["EN", " en-US ", "en_GB.UTF-8", "English", "eng", "英文"]),
        ("zh", ["zh-Hant-TW", "Chinese (Simplified)", "Mandarin", "中文"]),
        ("yue", ["Cantonese", "zh-yue"]),
        ("fr", ["Français", "Franc\u0327ais"]),
        ("ht", ["Haitian Creole"]),
        ("no", ["nb-NO"]),
        ("Klingon", ["Klingon"]),
    ],
)
def test_codes_tags_and_names(code, names):
    assert {language_code(name) for name in names} == {code}


def test_every_language_of_whisper_is_known_by_its_name():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    tokens = ModelFiles("openai/whisper-tiny").read_json("generation_config.json")["lang_to_id"]
    assert all(language_code(token[2:-2].upper()) == token[2:-2] for token in tokens)
    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


def test_hotwords_and_prompt_go_with_every_window(run):
    result = run(audio=40, hotwords="Stapes, 1,000 Acres\nincus", prompt="A lecture.")
    assert [heard.context for heard in result.heard] == [b" A lecture."] * 2
    assert all(heard.request.boosts for heard in result.heard)
    assert result.warnings == []


def test_a_long_prompt_keeps_its_end(run):
    result = run(prompt="x" * 500 + "end")
    assert result.warnings == ["the prompt is too long; only its last 220 tokens were used"]
    assert (result.prompt_tokens, result.heard[0].context[-4:]) == (225, b"xend")


def test_a_long_list_of_hotwords_is_boosted_whole_and_is_no_prompt(run):
    result = run(hotwords=[f"Term{i}" for i in range(3000)])
    assert (result.warnings, result.heard[0].context) == ([], b"")
    assert len(result.heard[0].request.boosts.lengths) == 4 * 2 * 3000  # with and without a space


@pytest.mark.parametrize("max_model_len", [448, 30, 9])
@pytest.mark.parametrize("conditioned", [False, True])
def test_a_long_chinese_prompt_leaves_room_and_whole_characters(run, max_model_len, conditioned):
    text = "今天天气很好我们去公园散步" * 100
    engine = {"max_model_len": max_model_len}
    result = run(audio=40, prompt=text, condition_on_previous_text=conditioned, engine=engine)
    assert result.warnings[0].startswith("the prompt is too long")
    assert result.text == counted((0, 40))
    for heard in result.heard:
        assert len(heard.context.decode().encode()) <= max(max_model_len // 2 - 4, 0)


def test_conditioning_gives_each_window_the_text_before_it(run):
    result = run(audio=70, condition_on_previous_text=True, prompt="Notes:")
    first, second, third = result.heard
    assert first.context == b" Notes:"
    assert second.context == f" Notes: {counted((0, second.start))}".encode()
    assert third.context.startswith(b" Notes:")
    assert third.context.endswith(counted((third.start - 5, third.start)).encode())


@pytest.mark.parametrize(
    ("param", "options"),
    [
        ("languages", {"language": "en", "languages": ["de"]}),
        ("language", {"language": 7}),
        ("hotwords", {"hotwords": ["fine", 3]}),
        ("prompt", {"prompt": "\ud800"}),
        ("temperature", {"beam_size": 2, "temperature": 0.5}),
        ("beam_size", {"beam_size": 2.5}),
        ("vad_filter", {"vad_filter": "no"}),
        ("vad_threshold", {"vad_threshold": float("nan")}),
        ("vad_threshold", {"vad_threshold": 0.2, "vad_filter": False}),
        ("best_of", {"best_of": 5}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(param, options):
    with pytest.raises(InvalidRequestError) as refusal:
        make_options(**options)
    assert refusal.value.param == param
