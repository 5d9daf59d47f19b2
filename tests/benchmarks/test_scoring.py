import pytest

from benchmarks.scoring import Clip, load_manifest, word_error_rate


def test_audio_paths_are_relative_to_the_manifest(tmp_path):
    manifest = tmp_path / "clips.jsonl"
    manifest.write_text('{"audio": "a/1.flac", "text": "HELLO", "duration": 2, "speaker": "7"}\n\n')
    assert load_manifest(manifest) == [Clip(tmp_path / "a/1.flac", "HELLO", 2.0)]


def test_a_bad_manifest_line_is_named(tmp_path):
    manifest = tmp_path / "clips.jsonl"
    manifest.write_text('{"audio": "1.flac", "text": "A", "duration": 2}\n{"audio": "2.flac"}\n')
    with pytest.raises(ValueError, match="line 2"):
        load_manifest(manifest)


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
