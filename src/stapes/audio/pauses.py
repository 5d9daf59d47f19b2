"""Cutting a long recording into windows where nobody is speaking."""

from collections.abc import Iterator

import numpy as np

from stapes.audio.recording import SAMPLE_RATE, Recording, Samples

_FRAME = SAMPLE_RATE // 100
_SHORTEST_LAST_SPAN = 2 * SAMPLE_RATE
# Quiet is judged over several widths at once (in frames). The wide ones favour a breath between sentences
# over the closure of a "p" or "t"; the narrow ones still find a gap in speech that has no such breath.
_WIDTHS = (5, 15, 31, 61)
_QUIET_DECIBELS = 6.0
# Below this much under the speech, quieter is no better: a dropout must not beat a real pause.
_DEPTH_DECIBELS = 40.0


def cut_at_pauses(recording: Recording, max_samples: int) -> Iterator[tuple[int, int]]:
    """Consecutive (start, stop) spans of at most `max_samples` that cover every sample once."""
    if max_samples < 1:
        raise ValueError(f"max_samples must be positive, not {max_samples}")
    start, end = 0, recording.num_samples
    while end - start > max_samples:
        earliest = start + (max_samples + 1) // 2
        latest = max(earliest, min(start + max_samples, end - _SHORTEST_LAST_SPAN))
        cut = earliest + _middle_of_best_pause(recording.read(earliest, latest))
        yield start, cut
        start = cut
    yield start, end


def _middle_of_best_pause(samples: Samples) -> int:
    count = len(samples) // _FRAME
    if not count:
        return len(samples)
    power = samples[: count * _FRAME].reshape(count, _FRAME).var(axis=1, dtype=np.float64)
    if not power.any():
        return len(samples)
    power += power.mean() * 10 ** (-_DEPTH_DECIBELS / 10)
    levels = np.array([_decibels_around(power, width) for width in _WIDTHS])
    best = count - 1 - int(levels.sum(axis=0)[::-1].argmin())  # Of equals, the latest makes fewer windows.

    loud = np.flatnonzero(levels[0] > levels[0, best] + _QUIET_DECIBELS)
    first = loud[loud < best].max(initial=-1) + 1
    stop = loud[loud > best].min(initial=count)
    return int(first + stop) * _FRAME // 2


def _decibels_around(power: Samples, width: int) -> Samples:
    # What lies beyond the ends is unseen, so it counts as speech.
    padded = np.pad(power, width // 2, constant_values=power.mean())
    decibels: Samples = 10 * np.log10(np.lib.stride_tricks.sliding_window_view(padded, width).mean(axis=1))
    return decibels
