import pytest

from stapes.audio.manifest import Clip
from stapes.bench.scoring import error_rate, error_rates


def word_error_rate(references, hypotheses, language="en"):
    return error_rate([Clip(None, text, 1, language) for text in references], hypotheses)


def test_case_punctuation_and_spelling_are_not_errors():
    assert word_error_rate(["MISTER GREY HAS TWENTY COLOURS"], [" Mr. Gray has 20 colors."]) == 0


def test_errors_are_pooled_over_clips():
    assert word_error_rate(["the cat sat down", "dog"], ["the cat sat down", "fog"]) == pytest.approx(20)


def test_dropped_and_invented_words_count():
    assert word_error_rate(["red fox", "blue hen"], ["red fox", ""]) == pytest.approx(50)
    assert word_error_rate(["red fox", ""], ["red fox", "thanks"]) == pytest.approx(50)


@pytest.mark.parametrize(("references", "hypotheses"), [(["cat"], []), ([], []), ([" "], ["cat"])])
def test_an_undefined_rate_is_refused(references, hypotheses):
    with pytest.raises(ValueError, match="references"):
        word_error_rate(references, hypotheses)


def test_languages_without_spaces_are_scored_by_character_and_keep_their_marks():
    assert word_error_rate(["你好。世界"], ["你好 世间!"], "zh") == pytest.approx(25)
    assert word_error_rate(["काम करो"], ["कम करो।"], "hi") == pytest.approx(50)


def test_words_and_characters_are_rated_apart_and_only_where_there_is_a_reference():
    clips = [Clip(None, "red fox"), Clip(None, "你好世界"), Clip(None, None)]
    assert error_rates(clips, ["red box", "你好世间", "more"]) == pytest.approx({"wer": 50, "cer": 25})
    assert error_rates([Clip(None, "")], ["invented"]) == {}
