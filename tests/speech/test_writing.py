from dataclasses import replace

import pytest

from stapes.models.interfaces import PromptContext
from stapes.speech.options import make_options
from stapes.speech.recognizers.base import Hypothesis, Language, RecognizeRequest, Token
from stapes.speech.writing import in_script, is_untranslated

MIXED = "然後接着说,什么是著名的头发 OK"


def hypothesis(text, language, size=2):
    data = text if isinstance(text, bytes) else text.encode()
    tokens = [Token(at, data[at : at + size], -0.1) for at in range(0, len(data), size)]
    request = RecognizeRequest(chunk=None, options=make_options(), context=PromptContext())
    return Hypothesis.for_request(replace(request, language=Language(language)), tokens)


@pytest.mark.parametrize("as_candidate", [False, True])
@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        (
            ["zh-CN", "zh-Hans", "zh_SG", "Chinese (Simplified)", "zh-Hans-TW"],
            "然后接着说,什么是著名的头发 OK",
        ),
        (["zh-TW", "zh-Hant", "zh-Hant-CN"], "然後接著說,什麼是著名的頭髮 OK"),
        (["zh"], MIXED),
    ],
)
def test_a_tag_gives_the_script_that_it_names(tags, wanted, as_candidate):
    for tag in tags:
        options = make_options(languages=["en", tag]) if as_candidate else make_options(language=tag)
        found = in_script(hypothesis(MIXED, "zh"), options.script)
        assert options.languages[-1] == "zh"
        assert "".join(word.text for word in found.words) == wanted
        assert found.token_ids == hypothesis(MIXED, "zh").token_ids


def test_japanese_and_unfinished_characters_are_left_alone():
    japanese = hypothesis("学校の後", "ja")
    assert in_script(japanese, "traditional") is japanese
    cut = in_script(hypothesis("学校说".encode()[:-1], "zh"), "traditional")
    assert b"".join(token.bytes for token in cut.tokens) == "學校说".encode()[:-1]


@pytest.mark.parametrize(
    ("text", "language", "untranslated"),
    [
        ("Die Karten für das Spiel waren schnell ausverkauft.", "de", True),
        ("It was a good game. Die Karten waren schnell ausverkauft.", "de", True),
        ("今天天气很好。", "zh", True),
        ("The tickets for Borussia Mönchengladbach were sold out.", "de", False),
        ("Okay.", "es", False),
        ("It was a good game.", "en", False),
    ],
)
def test_a_translation_is_checked_sentence_by_sentence(text, language, untranslated):
    assert is_untranslated(hypothesis(text, language, size=1)) == untranslated


@pytest.mark.parametrize("streamed", [False, True])
def test_a_translation_that_follows_its_prompts_language_is_made_again_without_it(run, streamed):
    def script(heard):
        return " Die Karten waren schnell ausverkauft." if heard.context else " The tickets sold out quickly."

    result = run(script, 2, streamed=streamed, task="translate", language="de", prompt="Ein Spiel.")
    assert result.text == "The tickets sold out quickly."
    assert ["without the prompt" in warning for warning in result.warnings] == [True]
