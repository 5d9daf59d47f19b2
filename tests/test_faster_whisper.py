"""faster-whisper's API, and the segments, progress and async form of our own that it rests on."""

import asyncio
import inspect
import io
import json
import shutil
import threading
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from stapes import LLM, InvalidRequestError, StapesError, StartupError
from stapes.faster_whisper import (
    BatchedInferencePipeline,
    WhisperModel,
    arguments,
    decode_audio,
    download_model,
    format_timestamp,
)
from stapes.faster_whisper.transcribe import Segment
from stapes.faster_whisper.vad import VadOptions, get_speech_timestamps
from tests.audio.media import wav
from tests.server.running import wait_for
from tests.spoken import DOOR, KEYS, RIVER, long_speech, samples_of, words


@pytest.fixture(scope="module")
def model(tiny):
    model = WhisperModel("Systran/faster-whisper-tiny", "cpu", compute_type="int8", local_files_only=True)
    yield model
    model.llm.close()


def text_of(transcription):
    return words("".join(segment.text for segment in transcription[0]))


@pytest.mark.parametrize("options", [{}, {"replacements": "river=>Rhine"}])
def test_segments_and_progress_add_up_to_the_transcript_in_both_forms(tiny, options):
    audio, progress = long_speech(3), []
    whole = tiny.transcribe(audio, **options)
    stream = tiny.transcribe_segments(
        audio, on_progress=lambda *both: progress.append((*both, threading.current_thread())), **options
    )
    seen = [(segment, len(progress)) for segment in stream]
    assert ([segment for segment, _ in seen], stream.transcript) == (whole.segments, whole)
    assert (seen[0][1] < len(progress)) == (not options)
    assert progress[-1] == (pytest.approx(whole.duration), whole.duration, threading.current_thread())

    async def main():
        segments = [segment async for segment in tiny.transcribe_segments(audio, **options)]
        return segments, await tiny.transcribe_async(audio, **options)

    assert asyncio.run(main()) == (whole.segments, whole)


def test_leaving_early_frees_the_work(tiny):
    async def leave():
        async for _ in tiny.transcribe_segments(long_speech(60)):
            break

    def fail(done, total):
        raise KeyError

    before = tiny._transcriber.stats.audio_seconds
    next(iter(stream := tiny.transcribe_segments(long_speech(60))))
    asyncio.run(leave())
    with pytest.raises(KeyError):
        tiny.transcribe(long_speech(60), on_progress=fail)
    wait_for(lambda: not tiny._transcriber._active_channels and not tiny._engine.busy)
    assert tiny._transcriber.stats.audio_seconds - before < 900
    with pytest.raises(StapesError, match="only once all"):
        stream.transcript  # noqa: B018


def test_an_error_names_its_file(tiny):
    with pytest.raises(InvalidRequestError, match=r"absent\.wav: "):
        list(tiny.transcribe_segments("absent.wav"))


def test_segments_are_lazy_and_have_faster_whispers_shape(model):
    before = model.llm._transcriber.stats.audio_seconds
    segments, info = model.transcribe(str(DOOR.path), beam_size=5, word_timestamps=True)
    assert (info.language, info.all_language_probs[0]) == ("en", ("en", info.language_probability))
    assert (info.duration, model.llm._transcriber.stats.audio_seconds) == (
        pytest.approx(2.02, abs=0.01),
        before,
    )
    [segment] = segments
    assert isinstance(segment, Segment)
    assert json.loads(json.dumps(asdict(info)))["transcription_options"]["temperatures"][:2] == [0, 0.2]
    assert (segment.id, segment.text) == (1, f" {DOOR.text}")
    assert "".join(word["word"] for word in segment._asdict()["words"]) == segment.text
    assert next(model.transcribe(str(DOOR.path), "en", temperature=0.1)[0]).words is None
    assert model.detect_language(samples_of(DOOR))[0] == "en"
    assert len(model.supported_languages) == 99 and {"en", "de"} < set(model.supported_languages)


def test_the_filter_and_clips_keep_the_recordings_times(model):
    audio = np.concatenate([samples_of(RIVER), np.zeros(160000, np.float32), samples_of(DOOR)])
    vad = {"min_silence_duration_ms": 500, "max_speech_duration_s": 20}
    segments, info = BatchedInferencePipeline(model=model).transcribe(
        audio, batch_size=16, vad_parameters=vad
    )
    last = list(segments)[-1]
    assert info.duration_after_vad < info.duration - 8 < last.start
    for clips in "15", [15, 99], [{"start": 15, "end": 30}]:
        [clipped] = model.transcribe(audio, clip_timestamps=clips)[0]
        assert (clipped.text, clipped.start) == (last.text, pytest.approx(last.start, abs=0.2))


def test_detecting_the_language_honours_the_filter(model):
    quiet = np.zeros(16000, np.float32)
    assert model.detect_language(quiet)[1] > 0
    assert model.detect_language(quiet, vad_filter=True) == ("en", 0, [])
    assert model.detect_language(quiet, vad_filter=True, vad_parameters=VadOptions(threshold=0))[1] > 0
    found = [model.transcribe(quiet, vad_filter=on)[1].language_probability > 0 for on in (False, True)]
    assert found == [True, False]
    with pytest.raises(InvalidRequestError, match="features"):
        model.detect_language(features=quiet)


def test_speech_timestamps_honour_each_option():
    pause = np.zeros(48000, np.float32)
    audio = np.concatenate([pause, samples_of(RIVER), pause, samples_of(DOOR), pause])
    river_end = len(pause) + len(samples_of(RIVER))

    def found(**options):
        return [(span["start"], span["end"]) for span in get_speech_timestamps(audio, VadOptions(**options))]

    river, door = found(speech_pad_ms=0)
    assert river == pytest.approx((len(pause), river_end), abs=8000)
    assert found() == [(start - 6400, end + 6400) for start, end in (river, door)]
    assert found(speech_pad_ms=0, min_silence_duration_ms=5000) == [(river[0], door[1])]
    assert found(speech_pad_ms=0, min_speech_duration_ms=2500) == [river]
    assert found(speech_pad_ms=0, neg_threshold=0) == [(0, len(audio))]
    parts = found(max_speech_duration_s=2)
    assert max(end - start for start, end in parts) <= 32000
    assert all(before[1] <= after[0] for before, after in pairwise(parts))
    assert get_speech_timestamps(pause) == get_speech_timestamps(pause[:0]) == []


def test_decode_audio_mixes_or_splits_the_channels():
    left = np.arange(1600, dtype=np.int16)
    stereo = wav(np.stack([left, 3 * left], 1))
    assert np.allclose(decode_audio(io.BytesIO(stereo)), 2 * left / 32768)
    assert np.allclose(decode_audio(io.BytesIO(stereo), split_stereo=True), [left / 32768, 3 * left / 32768])
    assert np.allclose(decode_audio(io.BytesIO(wav(left)), split_stereo=True), [left / 32768] * 2)
    with pytest.raises(InvalidRequestError, match="sampling_rate"):
        decode_audio(io.BytesIO(stereo), 8000)


def test_timestamps_have_hours_when_needed_or_asked_for():
    assert [format_timestamp(59.9996), format_timestamp(3661.5), format_timestamp(1, True, ",")] == [
        "01:00.000",
        "01:01:01.500",
        "00:00:01,000",
    ]


@pytest.mark.slow
def test_a_downloaded_folder_loads_by_itself(tmp_path):
    folder = download_model("tiny", tmp_path / "copy", cache_dir=str(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache")
    copy = WhisperModel(folder, "cpu")
    with copy.llm:
        assert text_of(copy.transcribe(samples_of(DOOR))) == words(DOOR.text)


def test_hotwords_need_no_commas(model):
    assert "kitchin" in text_of(model.transcribe(samples_of(KEYS), hotwords="Stapes Kitchin:5 in"))


@pytest.mark.parametrize(
    "given",
    [
        {"prefix": "So"},
        {"suppress_tokens": [5]},
        {"initial_prompt": [5]},
        {"clip_timestamps": "5,2"},
        {"vad_parameters": {"colour": 1}},
        {"language": "klingon"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_at_once(model, given):
    with pytest.raises(InvalidRequestError) as refusal:
        model.transcribe(str(DOOR.path), **given)
    assert [refusal.value.param] == [*given]


def test_a_converted_folder_is_told_what_to_load(tmp_path):
    (tmp_path / "model.bin").touch()
    (tmp_path / "config.json").write_text('{"suppress_ids": [1], "lang_ids": [2]}')
    for load in (WhisperModel, LLM):
        with pytest.raises(StartupError, match=r"CTranslate2.*converted from"):
            load(tmp_path)


def test_a_converted_model_on_the_hub_is_told_the_same(tmp_path):
    cached = tmp_path / "models--someone--tuned-ct2"
    (snapshot := cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text('{"suppress_ids": [1], "lang_ids": [2]}')
    with pytest.raises(StartupError, match=r"CTranslate2.*converted from"):
        WhisperModel("someone/tuned-ct2", download_root=str(tmp_path), revision="a" * 40)


def test_every_argument_is_documented():
    page = (Path(__file__).parents[1] / "docs/from-faster-whisper.md").read_text()
    names = [*arguments.BATCHED_DEFAULTS, *list(inspect.signature(WhisperModel).parameters)[1:]]
    assert [name for name in names if f"`{name}`" not in page] == []
