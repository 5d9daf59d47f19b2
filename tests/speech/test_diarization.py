import numpy as np
import pytest

from benchmarks.hotwords import read_rows
from benchmarks.speakers import score
from stapes import LLM, InvalidRequestError, render
from stapes.models.speaker.config import WINDOW_FRAMES
from stapes.speech.speakers.attribution import speakers_of_words
from stapes.speech.speakers.clustering import find_speakers
from stapes.speech.speakers.turns import FRAME_SECONDS, Windows
from stapes.speech.speakers.voices import SCALES, unit
from stapes.speech.transcript import Word
from tests.shared_speech import SPEECH, manifest, needs_speech
from tests.spoken import dialogue, needs_campplus


def count_found(sizes, counts=range(1, 17)):
    """For 2 s clips about as far from their speaker's voice, and from other speakers', as real ones are."""
    chance = np.random.default_rng(0)
    common = chance.normal(size=192)
    speakers = np.repeat([0.5 * common + chance.normal(size=192) for _ in sizes], sizes, 0)
    voices = unit(chance.permutation(speakers) + 0.8 * chance.normal(size=speakers.shape))
    clips = [(120 * index, 120 * index + 118) for index in range(len(voices))]
    return len(find_speakers(clips, voices, None, SCALES["campplus"], counts))


@pytest.mark.parametrize("sizes", [(1,), (2,), (60,), (40, 40), (2000, 8), (20, 30, 40, 50), (25,) * 12])
def test_the_number_of_speakers_is_estimated(sizes):
    assert count_found(sizes) == len(sizes)


@pytest.mark.parametrize(
    ("least", "most", "found"), [(1, 1, 1), (2, 2, 2), (5, 5, 5), (1, 2, 2), (2, 9, 3), (4, 9, 4)]
)
def test_bounds_on_the_number_are_kept_to(least, most, found):
    assert count_found((40, 40, 40), range(least, most + 1)) == found


def test_a_persons_laughs_do_not_add_up_to_a_speaker_over_hours():
    voices = np.float32([[1, 0, 0]] * 2000 + [[0, 1, 0]] * 2000 + [[0.35, 0, 0.94]] * 40)
    clips = [(120 * index, 120 * index + 118) for index in range(len(voices))]
    assert len(find_speakers(clips, voices, None, SCALES["campplus"], range(1, 17))) == 2


def test_a_short_answer_goes_to_the_person_whom_the_segmentation_hears():
    texts = [" Tell", " me.", " Well.", " Any", " pain?", " No.", " Any", " fever?"]
    speakers = [0, 0, 1, 0, 0, 1, 0, 0]
    frames = np.array(
        [(0, 60), (60, 120), (130, 250), (260, 300), (300, 360), (362, 380), (382, 440), (440, 500)]
    )
    activity = np.zeros((1, WINDOW_FRAMES, 3), np.float32)
    for (start, stop), speaker in zip(frames, speakers, strict=True):
        activity[0, start:stop, 2 - speaker] = 1
    words = [
        Word(word=text, start=start, end=end, probability=1, token_count=1)
        for text, (start, end) in zip(texts, frames * FRAME_SECONDS, strict=True)
    ]
    # The answer's own clip sounds a little more like the person who asked.
    clips = [(0, 120), (130, 250), (260, 360), (362, 380), (382, 500)]
    scores = np.array([(2, 1), (1, 2), (2, 1), (1.1, 1), (2, 1)], np.float32)
    assert speakers_of_words(words, frames, clips, scores, Windows(np.array([0]), activity)) == speakers
    assert speakers_of_words(words, frames, clips, scores, None)[5] == 0


def test_the_stand_by_tells_speakers_apart_and_without_it_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("STAPES_CACHE", str(tmp_path))
    with LLM("openai/whisper-tiny") as llm:
        with monkeypatch.context() as patch:
            patch.setattr("stapes.models.speaker.sources.find_spec", lambda _: None)
            with pytest.raises(InvalidRequestError, match=r"--spk-model.*pip install --no-deps resemblyzer"):
                llm.transcribe(dialogue(), spk=True)
        assert {segment.speaker for segment in llm.transcribe(dialogue(), spk=True).segments} == {0, 1}


def test_speakers_change_neither_words_nor_tokens(tiny):
    plain, labelled = (tiny.transcribe(dialogue(), spk=spk) for spk in (False, True))
    assert labelled.words == plain.words
    assert [t for s in labelled.segments for t in s.tokens] == [t for s in plain.segments for t in s.tokens]
    assert all(b"".join(token.bytes for token in s.logprobs).decode() == s.text for s in labelled.segments)
    with pytest.raises(InvalidRequestError, match="needs a transcript made with spk"):
        render(plain, "diarized_json")


@needs_speech
@needs_campplus
@pytest.mark.parametrize(
    ("folder", "count", "max_wrong"),
    [("word_times", 2, 0.07), pytest.param("consultations", 6, 0.02, marks=pytest.mark.slow)],
)
def test_words_of_real_conversations_get_the_right_speaker(base, folder, count, max_wrong):
    rows = read_rows(SPEECH / folder / "manifest.jsonl")[:count]
    transcripts = base.transcribe([row["audio"] for row in rows], language="en", spk=True)
    scores = list(map(score, rows, transcripts))
    assert sum(each.wrong for each in scores) <= max_wrong * sum(each.words for each in scores)


@needs_speech
@needs_campplus
def test_one_reader_is_one_speaker(tiny):
    paths = [row["audio"] for row in manifest("hard/manifest.jsonl") if row["kind"] == "long"]
    for transcript in tiny.transcribe(paths, language="en", spk=True):
        assert {segment.speaker for segment in transcript.segments} == {0}
