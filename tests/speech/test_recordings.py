"""The whole pipeline on real weights."""

import numpy as np
import pytest

from stapes import LLM
from stapes.audio.decode import decode
from stapes.audio.manifest import Clip
from stapes.bench.scoring import error_rate
from tests.audio import media
from tests.shared_speech import manifest, needs_speech
from tests.spoken import DOOR, KEYS, RIVER, long_speech, samples_of, words


def silence(seconds):
    return np.zeros(round(seconds * 16000), np.float32)


def samples(row):
    return media.samples_of(decode(row["audio"]))


def hard(kind):
    return [row for row in manifest("hard/manifest.jsonl") if row["kind"] == kind]


@pytest.mark.parametrize("gain", [1e-4, 1e-2, 32768])
def test_any_level(tiny, gain):
    assert tiny.transcribe(samples_of(DOOR) * gain).text == DOOR.text


def test_channels_that_cancel_each_other(tiny):
    assert tiny.transcribe(np.stack([samples_of(DOOR), -samples_of(DOOR)])).text == DOOR.text


@pytest.mark.parametrize(
    ("container", "codec"), [("flac", "flac"), ("mp3", "libmp3lame"), ("webm", "libopus"), ("mp4", "aac")]
)
def test_any_container_gives_the_same_words(tiny, container, codec):
    assert words(tiny.transcribe(media.encode(container, codec, samples_of(DOOR))).text) == words(DOOR.text)


@pytest.mark.parametrize("vad_filter", [True, False])
def test_words_keep_their_times_after_a_late_start_and_a_long_gap(tiny, vad_filter):
    first = np.concatenate([samples_of(DOOR), silence(1)])
    file = media.movie(
        ("matroska", "mpeg4", "aac", 16000),
        np.concatenate([first, samples_of(KEYS)]),
        place=lambda time: time + (5 if time < 2.5 else 36_000),
    )
    transcript = tiny.transcribe(file, language="en", vad_filter=vad_filter)
    starts = {words(word.word)[0]: word.start for word in transcript.words}
    assert 5 < starts["door"] < 7
    assert 36_003 < starts["kitchen"] < transcript.duration < 36_010


def test_the_track_is_chosen_in_files_and_live(tiny):
    file = media.encode("matroska", "flac", samples_of(KEYS), samples_of(DOOR), tags=("ger", "eng"))
    for options in ({"language": "en"}, {"audio_track": 2}):
        assert words(tiny.transcribe(file, **options).text) == words(DOOR.text)
        *_, last = tiny.streaming_generate(file, chunk_ms=5000, **options)
        assert words(last["text"]) == words(DOOR.text)


@pytest.mark.parametrize("lead", [0, 12.3])
def test_a_phrase_said_again_and_again_across_a_cut(base, lead):
    river = np.tile(samples_of(RIVER), 2)[: round(lead * 16000)]
    text = base.transcribe(
        np.concatenate([river, *[samples_of(DOOR)] * 5, samples_of(RIVER)]), language="en"
    ).text
    assert words(text).count("door") == 5


def test_hotwords_that_are_not_spoken_do_not_appear(base):
    hotwords = ["Stapes", "Kubernetes", "Ljubljana"]
    hiss = np.random.default_rng(0).normal(0, 0.02, 80000)
    found = base.transcribe([silence(5), hiss, samples_of(KEYS)], hotwords=hotwords)
    assert [words(transcript.text) for transcript in found] == [[], [], words(KEYS.text)]


@pytest.mark.parametrize("minutes", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_the_last_word_is_placed_as_well_as_the_first(tiny, minutes):
    alone = next(word.start for word in tiny.transcribe(samples_of(KEYS)).words if "kitchen" in word.word)
    pauses = np.random.default_rng(0).exponential(2, 1000)
    pieces, wanted = [], []
    while (length := sum(map(len, pieces))) < minutes * 60 * 16000:
        wanted.append(length / 16000 + alone)
        pieces += [samples_of(KEYS), samples_of(RIVER), silence(0.3 + pauses[len(wanted)])]
    found = [
        word.start
        for word in tiny.transcribe(np.concatenate(pieces), language="en").words
        if "kitchen" in word.word
    ]
    assert found == pytest.approx(wanted, abs=0.2)


@pytest.mark.parametrize(
    "options", [{"condition_on_previous_text": True}, {"beam_size": 3}, {"vad_filter": False}]
)
def test_each_way_of_decoding_reaches_the_end(base, options):
    found = [
        word
        for word in words(base.transcribe(long_speech(3), **options).text)
        if word in ("river", "door", "kitchen")
    ]
    assert found == ["river", "door", "kitchen"] * 3


def test_a_short_model_length_loses_nothing():
    with LLM("openai/whisper-base", max_model_len=24) as llm:
        transcript = llm.transcribe(long_speech(1), language="en")
    assert transcript.finish_reason == "stop"
    assert error_rate([Clip(None, f"{RIVER.text} {DOOR.text} {KEYS.text}", 0)], [transcript.text]) < 10


@needs_speech
@pytest.mark.parametrize("language", [None, "en"])
def test_noise_and_music_give_no_text(base, language):
    found = base.transcribe([row["audio"] for row in hard("nonspeech")], language=language)
    assert len(found) == 16
    assert sum(bool(transcript.text) for transcript in found) <= 1


@needs_speech
def test_single_words_are_kept(tiny):
    assert all(t.text for t in tiny.transcribe([row["audio"] for row in hard("short")[::3]], language="en"))


@needs_speech
def test_language_is_found_after_silence_and_for_each_request(base):
    rows = {row["language"]: row for row in manifest("multilingual/manifest.jsonl")}
    clips = [np.concatenate([silence(40), samples(rows["de"])]), samples(rows["fr"]), samples(rows["zh"])]
    found = base.transcribe(clips)
    assert [transcript.language for transcript in found] == ["de", "fr", "zh"]
    assert error_rate([Clip(None, rows["de"]["text"], 0, "de")], [found[0].text]) < 50
    assert found[0].words[0].start > 39.5


@needs_speech
@pytest.mark.slow
def test_unbroken_speech_loses_no_word_wherever_the_cut_falls(base):
    rows = sorted(
        (r for r in manifest("librispeech/manifest.jsonl") if r["chapter"] == "7021-79730"),
        key=lambda r: r["id"],
    )[1:4]
    frames = np.concatenate([samples(row) for row in rows])
    frames = frames[: len(frames) // 320 * 320].reshape(-1, 320)
    loud = np.convolve(frames.std(1) > 0.1 * frames.std(), np.ones(3), "same") > 0
    unbroken = frames[loud].ravel()
    assert len(unbroken) > 32 * 16000
    shifted = [np.concatenate([silence(step / 10), unbroken]) for step in range(0, 150, 7)]
    wanted = words(" ".join(row["text"] for row in rows))
    for transcript in base.transcribe(shifted, language="en", vad_filter=False):
        assert abs(len(words(transcript.text)) - len(wanted)) <= 1
        assert words("".join(word.word for word in transcript.words)) == words(transcript.text)
