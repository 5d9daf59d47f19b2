"""Silencing what leaks from one channel into another, so that each speaker's words are heard only once.

A leak is a fainter copy of another channel, perhaps delayed. It is silenced only while the channel has no
more sound than that copy accounts for, so that people who talk at the same time are both kept.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stapes.audio.chunking import SPEECH_SCALE
from stapes.audio.recording import FRAME_SAMPLES, Recording, Samples


@dataclass(frozen=True)
class LeakPolicy:
    """Lengths are in frames of 32 ms, and gains are ratios of power."""

    block_frames: int = 32  # channels are compared in blocks of this length
    max_delay_frames: int = 20  # the echo of a long-distance call
    max_gain: float = 0.1  # a louder copy cannot be told from a speaker whom both microphones share
    # The two channels' loudness must rise and fall together this closely. Two talkers reach about 0.3.
    min_correlation: float = 0.7
    # A channel has sound of its own where it is this much louder than the leak, or than its own noise.
    margin: float = 8.0
    noise_quantile: float = 0.1
    spread_frames: int = 3  # a room and a telephone line smear a sound over about this long
    kept_frames: int = 8  # on each side of a channel's own sound, for the soft edges of words


LEAKS = LeakPolicy()


class Leak(NamedTuple):
    gain: float
    delay: int  # in frames


def without_crosstalk(recording: Recording) -> Recording:
    """Return the recording with its leaks silenced. It reads from the original, which must stay open."""
    if recording.channels == 1 or recording.num_stored < LEAKS.block_frames * FRAME_SAMPLES:
        return recording
    power = recording.frame_power()
    is_speech = recording.speech[:, : power.shape[1]] > SPEECH_SCALE // 2
    leaked = np.zeros_like(power)
    for source, target in permutations(range(recording.channels), 2):
        if leak := find_leak(power[source], is_speech[source], power[target]):
            leaked[target] += leak.gain * _widened(_delayed(power[source], leak.delay), LEAKS.spread_frames)
    if not leaked.any():
        return recording
    return recording.silenced(np.array([_only_leak(*pair) for pair in zip(power, leaked, strict=True)]))


def find_leak(source: Samples, is_speech: NDArray[np.bool_], target: Samples) -> Leak | None:
    """Find a fainter copy of `source` in `target`, from the power of each frame."""
    talking = _blocks(is_speech).mean(1) > 0.5
    if not talking.any():
        return None
    gains = _blocks(target).sum(1) / np.maximum(_blocks(source).sum(1), np.finfo(np.float32).tiny)
    # In the other blocks the target may be talking too.
    alone = talking & (gains <= min(np.median(gains[talking]), LEAKS.max_gain))
    if not alone.any():
        return None
    heard = _blocks(target)[alone]
    delayed = [_blocks(_delayed(source, delay))[alone] for delay in range(LEAKS.max_delay_frames + 1)]
    correlations = [np.median(_correlations(np.sqrt(heard), np.sqrt(said))) for said in delayed]
    delay = int(np.argmax(correlations))
    if correlations[delay] < LEAKS.min_correlation:
        return None
    said = np.maximum(delayed[delay].sum(1), np.finfo(np.float32).tiny)
    gain = float(np.median(heard.sum(1) / said))
    return Leak(gain, delay) if gain <= LEAKS.max_gain else None


def _only_leak(power: Samples, leaked: Samples) -> NDArray[np.bool_]:
    """Mark the frames that have a leak, and no sound of the channel's own in or near them."""
    noise = np.quantile(power, LEAKS.noise_quantile)
    has_own = _widened(power > LEAKS.margin * (leaked + noise), LEAKS.kept_frames)
    return np.asarray(~has_own & _widened(leaked > noise / LEAKS.margin, LEAKS.kept_frames))


def _blocks(frames: NDArray[Any]) -> NDArray[Any]:
    count = len(frames) // LEAKS.block_frames
    return frames[: count * LEAKS.block_frames].reshape(count, LEAKS.block_frames)


def _delayed(power: Samples, frames: int) -> Samples:
    return np.pad(power, (frames, 0))[: len(power)]


def _widened(values: NDArray[Any], frames: int) -> NDArray[Any]:
    """Return the largest value within `frames` of each."""
    return np.asarray(sliding_window_view(np.pad(values, frames), 2 * frames + 1).max(1))


def _correlations(first: Samples, second: Samples) -> Samples:
    """Return the correlation of each pair of rows. It is 0 if either is constant."""
    first, second = first - first.mean(1, keepdims=True), second - second.mean(1, keepdims=True)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.asarray((first * second).sum(1) / np.maximum(norms, np.finfo(np.float32).tiny))
