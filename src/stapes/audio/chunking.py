"""Chunks of a recording, and cutting a long one into windows where nobody is speaking."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Recording, Samples

Span = tuple[int, int]

# `AudioChunk.speech` has a value for this many samples.
STEP_SAMPLES = SAMPLE_RATE // 100
# Speech that has begun goes on until its probability falls below this share of the threshold.
RELEASE = 0.5


@dataclass(frozen=True)
class SpeechFilter:
    threshold: float = 0.35
    padding_ms: int = 400  # kept on both sides of speech
    silence_ms: int = 2000  # a shorter pause is kept whole


class AudioChunk:
    """Positions count samples from the excerpt's start; spans count them from the recording's."""

    def __init__(self, recording: Recording, channel: int, spans: list[Span]) -> None:
        self._recording = recording
        self._channel = channel
        self.spans = spans
        self._origins, stops = np.array(spans, np.int64).reshape(-1, 2).T
        self.edges = np.concatenate([[0], np.cumsum(stops - self._origins)])  # the spans' positions
        self.num_samples = int(self.edges[-1])

    @classmethod
    def whole(cls, recording: Recording, channel: int = 0) -> Self:
        """All the audio that the channel has, which leaves out the middle of a long gap."""
        return cls(recording, channel, recording.spans_of(0, recording.num_stored))

    @classmethod
    def spoken(cls, recording: Recording, channel: int, keep: SpeechFilter) -> Self:
        """The channel without its long pauses. It is empty if nobody speaks."""
        speech, end = recording.speech[channel], recording.num_stored
        padding, silence = (ms * SAMPLE_RATE // 1000 for ms in (keep.padding_ms, keep.silence_ms))
        changes = np.diff(speech >= 255 * keep.threshold * RELEASE, prepend=False, append=False)
        spans: list[Span] = []
        for first, last in np.flatnonzero(changes).reshape(-1, 2).tolist():
            if speech[first:last].max() < 255 * keep.threshold:
                continue
            start, stop = first * FRAME_SAMPLES, min(last * FRAME_SAMPLES, end)
            if spans and start - spans[-1][1] < max(silence, 2 * padding + 1):
                start = spans.pop()[0]
            spans.append((start, stop))
        edge = max(silence, padding + 1)
        padded = [(0 if a < edge else a - padding, end if end - b < edge else b + padding) for a, b in spans]
        return cls(recording, channel, [span for stored in padded for span in recording.spans_of(*stored)])

    @property
    def seconds(self) -> float:
        return self.num_samples / SAMPLE_RATE

    def part(self, start: int, stop: int) -> Self:
        stop = min(stop, self.num_samples)
        first, last = np.searchsorted(self.edges, [start + 1, stop]).tolist() if start < stop else (1, 0)
        spans = []
        for (origin, end), edge in zip(
            self.spans[first - 1 : last], self.edges[first - 1 : last].tolist(), strict=True
        ):
            spans.append((origin + max(start - edge, 0), min(origin + stop - edge, end)))
        return type(self)(self._recording, self._channel, spans)

    def samples(self) -> Samples:
        return np.concatenate(
            [np.empty(0, np.float32), *(self._recording.read(*span, self._channel) for span in self.spans)]
        )

    def speech(self) -> Samples:
        """The probability of speech at every STEP_SAMPLES."""
        positions = self.on_timeline(np.arange(0, self.num_samples, STEP_SAMPLES))
        frames = self._recording.stored_at(positions) // FRAME_SAMPLES
        return np.asarray(self._recording.speech[self._channel, frames] / 255, np.float32)

    def on_timeline(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The recording's sample at each position. The excerpt's end maps to the end of its last span."""
        index = np.searchsorted(self.edges[:-1], positions, "right") - 1
        samples: NDArray[np.int64] = self._origins[index] + positions - self.edges[index]
        return samples


_SHORTEST_LAST_SPAN = 2 * SAMPLE_RATE
# Quiet is judged over several widths at once (in steps). The wide ones favour a breath between sentences
# over the closure of a "p" or "t"; the narrow ones still find a gap in speech that has no such breath.
_WIDTHS = (5, 15, 31, 61)
_QUIET_DECIBELS = 6.0
# Below this much under the speech, quieter is no better: a dropout must not beat a real pause.
_DEPTH_DECIBELS = 40.0
# Certain speech counts as this much louder, which finds the pauses under music or noise.
_SPEECH_DECIBELS = 10.0


def cut_at_pauses(excerpt: AudioChunk, max_samples: int) -> Iterator[AudioChunk]:
    """Consecutive parts of at most `max_samples` that cover every sample once."""
    if max_samples < 1:
        raise ValueError(f"max_samples must be positive, not {max_samples}")
    start, end = 0, excerpt.num_samples
    while end - start > max_samples:
        earliest = start + (max_samples + 1) // 2
        latest = max(earliest, min(start + max_samples, end - _SHORTEST_LAST_SPAN))
        cut = best_pause(excerpt, earliest, latest)
        yield excerpt.part(start, cut)
        start = cut
    if end:
        yield excerpt.part(start, end)


def best_pause(excerpt: AudioChunk, earliest: int, latest: int) -> int:
    """The position to cut at: where a long pause was left out, or else where it is quietest."""
    joint = int(excerpt.edges[np.searchsorted(excerpt.edges[:-1], latest, "right") - 1])
    if joint and joint >= earliest:
        return joint
    stretch = excerpt.part(earliest, latest)
    return earliest + _middle_of_best_pause(stretch.samples(), stretch.speech())


def _middle_of_best_pause(samples: Samples, speech: Samples) -> int:
    count = len(samples) // STEP_SAMPLES
    if not count:
        return len(samples)
    power = samples[: count * STEP_SAMPLES].reshape(count, STEP_SAMPLES).var(axis=1, dtype=np.float64)
    if not power.any():
        return len(samples)
    power += power.mean() * 10 ** (-_DEPTH_DECIBELS / 10)
    levels = np.array([_decibels_around(power, width) for width in _WIDTHS])
    loudness = levels.mean(axis=0) + _SPEECH_DECIBELS * speech[:count]
    best = count - 1 - int(loudness[::-1].argmin())  # Of equals, the latest makes fewer windows.

    narrow = levels[0] + _SPEECH_DECIBELS * speech[:count]
    loud = np.flatnonzero(narrow > narrow[best] + _QUIET_DECIBELS)
    first = loud[loud < best].max(initial=-1) + 1
    stop = loud[loud > best].min(initial=count)
    return int(first + stop) * STEP_SAMPLES // 2


def _decibels_around(power: Samples, width: int) -> Samples:
    # What lies beyond the ends is unseen, so it counts as speech.
    padded = np.pad(power, width // 2, constant_values=power.mean())
    decibels: Samples = 10 * np.log10(np.lib.stride_tricks.sliding_window_view(padded, width).mean(axis=1))
    return decibels
