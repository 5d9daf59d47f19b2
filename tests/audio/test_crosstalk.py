import numpy as np
import pytest

from stapes.audio.crosstalk import without_crosstalk
from stapes.audio.decode import from_array
from tests.spoken import KEYS, RIVER, TRAIN, samples_of

SECOND = 16000


def call(overlap=0.0):
    """One side says RIVER and the other KEYS. Returns the sides, and where the second begins."""
    first, second = samples_of(RIVER), samples_of(KEYS)
    start = len(first) - round(overlap * SECOND)
    sides = np.zeros((2, start + len(second) + SECOND), np.float32)
    sides[0, : len(first)], sides[1, start : start + len(second)] = first, second
    return sides, start


def cleaned(sides):
    with from_array(sides.astype(np.float32), separate=True) as original:
        recording = without_crosstalk(original)
        samples = [recording.read(0, recording.num_samples, channel) for channel in range(len(sides))]
        return np.array(samples), recording.speech


def kept_share(after, before):
    return np.square(after).sum() / np.square(before).sum()


@pytest.mark.parametrize("decibels", [-15, -34, -50])
@pytest.mark.parametrize("delay", [0, 100, 5000])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_leak_is_silenced_and_the_speakers_are_kept(decibels, delay, noise):
    sides, start = call()
    mixed = sides + 10 ** (decibels / 20) * np.roll(sides[::-1], delay, axis=1)
    mixed += np.random.default_rng(0).normal(0, noise, mixed.shape)
    samples, speech = cleaned(mixed)
    leak_end = start - SECOND // 2
    assert kept_share(samples[1, :leak_end], mixed[1, :leak_end]) < 0.01
    assert speech[1, : leak_end // 512].max() < 128
    assert kept_share(samples[0, :start], mixed[0, :start]) > 0.995
    assert kept_share(samples[1, start:], mixed[1, start:]) > 0.99


def test_people_who_talk_at_once_are_both_kept():
    sides, start = call(overlap=3)
    sides[1] *= 0.3
    mixed = sides + 0.02 * sides[::-1]
    samples, _ = cleaned(mixed)
    both = slice(start, start + 3 * SECOND)
    assert kept_share(samples[0, both], mixed[0, both]) > 0.995
    assert kept_share(samples[1, both], mixed[1, both]) > 0.995
    assert not samples[1, : start - SECOND].any()


@pytest.mark.parametrize("other", [0.02 * samples_of(TRAIN), samples_of(RIVER), 0 * samples_of(RIVER)])
def test_a_quiet_speaker_a_twin_channel_and_silence_are_no_leak(other):
    sides = np.stack([samples_of(RIVER), other[: len(samples_of(RIVER))]])
    assert np.array_equal(cleaned(sides)[0], sides)
