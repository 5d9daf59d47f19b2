from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from stapes.audio.chunking import AudioChunk, SpeechFilter
from stapes.audio.decode import from_array
from stapes.audio.vad import Silero, detect_speech
from stapes.utils.native import native_kernels
from tests.audio.media import marked, tone
from tests.spoken import DOOR, long_speech, samples_of

HISS = np.random.default_rng(0).normal(0, 0.01, 16000 * 10).astype(np.float32)


def spoken_seconds(recording, channel=0, **settings):
    return [
        (a / 16000, b / 16000)
        for a, b in AudioChunk.spoken(recording, channel, SpeechFilter(**settings)).spans
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's, about TorchScript
@pytest.mark.parametrize("isa", [None, *native_kernels()])
def test_probabilities_are_sileros_own_in_any_blocks(isa):
    samples = long_speech(1)[: 512 * 300] + HISS[: 512 * 300]
    published = torch.jit.load(Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit")
    wanted = published.audio_forward(torch.from_numpy(samples)[None], 16000)[0].numpy()
    silero = Silero(native_kernels().get(isa))
    frames, state = sliding_window_view(np.pad(samples, (64, 0)), 576)[::512], silero.new_state()
    found = np.concatenate([silero(block, state) for block in np.split(frames, [1, 130])])
    assert wanted.min() < 0.1 < 0.9 < wanted.max()
    assert found == pytest.approx(wanted, abs=1e-3)


def test_the_size_of_the_blocks_changes_nothing(monkeypatch):
    wanted = detect_speech(long_speech(2) / 50)
    monkeypatch.setattr("stapes.audio.vad._BLOCK_FRAMES", 37)
    assert np.array_equal(detect_speech(long_speech(2) / 50), wanted)


@pytest.mark.parametrize(
    "sound", [HISS * 0, HISS, HISS * 50, tone(10)], ids=["zeros", "hiss", "roar", "tone"]
)
def test_steady_sounds_are_not_speech(sound):
    assert spoken_seconds(from_array(sound)) == []


@pytest.mark.parametrize("gain", [1e-3, 1, 32768])
def test_speech_is_found_at_any_level_even_after_loud_speech(gain):
    door, silence = samples_of(DOOR), HISS * 0
    _, (start, stop) = spoken_seconds(from_array(np.concatenate([door, silence, door * gain, silence])))
    begins = len(door) / 16000 + 10
    assert (start, stop) == pytest.approx((begins - 0.4, begins + len(door) / 16000 + 0.4), abs=0.3)


def test_each_channel_has_its_own_speech():
    door = samples_of(DOOR)
    call = from_array([np.pad(door, (0, 160000)), np.pad(door, (160000, 0))], separate=True)
    assert [round(spoken_seconds(call, channel)[0][0]) for channel in (0, 1)] == [0, 10]


def test_short_pauses_are_kept_whole_and_long_ones_down_to_the_padding():
    recording = marked(np.zeros(16000 * 32, np.float32), [(1.6, 4), (5.6, 8), (16, 20)])
    assert spoken_seconds(recording) == [(0, 8.4), (15.6, 20.4)]
    assert spoken_seconds(recording, silence_ms=0, padding_ms=0) == [(1.6, 4), (5.6, 8), (16, 20)]
    assert spoken_seconds(recording, silence_ms=0, padding_ms=5000) == [(0, 25)]


def test_the_threshold_decides_about_faint_speech():
    recording = marked(HISS, [(4, 6)], probability=0.3)
    assert (len(spoken_seconds(recording)), len(spoken_seconds(recording, threshold=0.2))) == (0, 1)


@given(st.sets(st.integers(0, 99), min_size=2), st.integers(0, 100), st.integers(0, 100))
def test_a_chunk_and_its_parts_know_where_each_sample_came_from(bounds, start, stop):
    bounds = sorted(bounds)
    spans = list(zip(bounds[::2], bounds[1::2], strict=False))
    part = AudioChunk(marked(np.arange(100, dtype=np.float32)), 0, tuple(spans)).part(start, stop)
    wanted = [sample for span in spans for sample in range(*span)][start:stop]
    assert part.samples().tolist() == wanted
    assert part.on_timeline(np.arange(part.num_samples)).tolist() == wanted
