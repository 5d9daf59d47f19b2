"""Chunks of a recording, and cutting a long one into windows where nobody is speaking."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Recording, Samples

Span = tuple[int, int]

# `AudioChunk.speech` has a value for this many samples.
STEP_SAMPLES = SAMPLE_RATE // 100
# `Recording.speech` keeps each probability in a byte, multiplied by this.
SPEECH_SCALE = 255
# Speech that has begun goes on until its probability falls below this share of the threshold.
RELEASE_RATIO = 0.5
# A step counts as speech if that is likelier than not, whatever threshold chose the chunk.
_SPEECH_PROBABILITY = 0.5


@dataclass(frozen=True)
class SpeechFilter:
    """Which audio is kept for the model."""

    threshold: float = 0.35  # the detector's probability at which speech begins
    padding_ms: int = 400  # kept on both sides of speech
    silence_ms: int = 2000  # a shorter pause is kept whole


def speech_runs(
    recording: Recording, channel: int, threshold: float, release: float, min_pause: int
) -> list[Span]:
    """Find the stored samples that hold speech, without padding. Runs with a shorter pause are joined.

    Speech is a run of frames above `release`, of which one at least reaches `threshold`.
    """
    speech = recording.speech[channel]
    changes = np.diff(speech >= SPEECH_SCALE * release, prepend=False, append=False)
    spans: list[Span] = []
    for first, last in np.flatnonzero(changes).reshape(-1, 2).tolist():
        if speech[first:last].max() < SPEECH_SCALE * threshold:
            continue
        start, stop = first * FRAME_SAMPLES, min(last * FRAME_SAMPLES, recording.num_stored)
        if spans and start - spans[-1][1] < min_pause:
            start = spans.pop()[0]
        spans.append((start, stop))
    return spans


@dataclass(frozen=True, eq=False)
class AudioChunk:
    """Stretches of one channel of a recording, joined end to end. Samples are read only when asked for.

    Positions count samples from the chunk's start, and spans count them from the recording's.
    """

    recording: Recording
    channel: int
    spans: tuple[Span, ...]

    @cached_property
    def edges(self) -> tuple[int, ...]:
        """The position at which each span begins, and then the chunk's end."""
        return (0, *accumulate(stop - start for start, stop in self.spans))

    @property
    def num_samples(self) -> int:
        return self.edges[-1]

    @classmethod
    def whole(cls, recording: Recording, channel: int = 0) -> Self:
        """Take all the audio that the channel has, which leaves out the middle of a long gap."""
        return cls(recording, channel, tuple(recording.spans_of(0, recording.num_stored)))

    @classmethod
    def spoken(cls, recording: Recording, channel: int, speech_filter: SpeechFilter) -> Self:
        """Take the channel without its long pauses. The chunk is empty if nobody speaks."""
        end, threshold = recording.num_stored, speech_filter.threshold
        padding = speech_filter.padding_ms * SAMPLE_RATE // 1000
        silence = speech_filter.silence_ms * SAMPLE_RATE // 1000
        spans = speech_runs(
            recording, channel, threshold, threshold * RELEASE_RATIO, max(silence, 2 * padding + 1)
        )
        edge = max(silence, padding + 1)  # A shorter silence at either end of the recording is kept too.
        padded: list[Span] = []
        for start, stop in spans:
            padded += recording.spans_of(
                0 if start < edge else start - padding, end if end - stop < edge else stop + padding
            )
        return cls(recording, channel, tuple(padded))

    @property
    def seconds(self) -> float:
        return self.num_samples / SAMPLE_RATE

    def part(self, start: int, stop: int) -> Self:
        """Return the chunk between two positions."""
        stop = min(stop, self.num_samples)
        if start >= stop:
            return replace(self, spans=())
        spans = []
        for index in range(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop)):
            (origin, end), edge = self.spans[index], self.edges[index]
            spans.append((origin + max(start - edge, 0), min(origin + stop - edge, end)))
        return replace(self, spans=tuple(spans))

    def samples(self) -> Samples:
        """Read the audio into a new array."""
        return np.concatenate(
            [np.empty(0, np.float32), *(self.recording.read(*span, self.channel) for span in self.spans)]
        )

    def speech(self) -> Samples:
        """Return the probability of speech at every STEP_SAMPLES."""
        positions = self.on_timeline(np.arange(0, self.num_samples, STEP_SAMPLES))
        frames = self.recording.stored_at(positions) // FRAME_SAMPLES
        return np.asarray(self.recording.speech[self.channel, frames] / SPEECH_SCALE, np.float32)

    @cached_property
    def is_speech(self) -> NDArray[np.bool_]:
        """Whether there is speech, at every STEP_SAMPLES."""
        return self.speech() >= _SPEECH_PROBABILITY

    def speech_seconds(self, start: int, stop: int) -> float:
        """Measure the speech between two positions."""
        steps = np.count_nonzero(self.is_speech[start // STEP_SAMPLES : stop // STEP_SAMPLES])
        return int(steps) * STEP_SAMPLES / SAMPLE_RATE

    def on_timeline(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the recording's sample at each position. The chunk's end is the end of its last span."""
        edges = np.array(self.edges[:-1], np.int64)
        shifts = np.array([start for start, _ in self.spans], np.int64) - edges
        samples: NDArray[np.int64] = positions + shifts[np.searchsorted(edges, positions, "right") - 1]
        return samples


@dataclass(frozen=True)
class PauseSearchPolicy:
    """How the best place for a cut is found."""

    # Quiet is judged over several widths at once, in steps. The wide ones favour a breath between sentences
    # over the closure of a "p" or "t"; the narrow ones still find a gap in speech that has no such breath.
    widths: tuple[int, ...] = (5, 15, 31, 61)
    quiet_decibels: float = 6.0  # a pause reaches as far as the level stays within this of its quietest
    # Below this much under the speech, quieter is no better: a dropout must not beat a real pause.
    depth_decibels: float = 40.0
    # Certain speech counts as this much louder, which finds the pauses under music or noise.
    speech_decibels: float = 10.0
    # No cut leaves less for the last window, where a word or two would lack all context.
    min_last_samples: int = 2 * SAMPLE_RATE


PAUSE_SEARCH = PauseSearchPolicy()


def cut_at_pauses(chunk: AudioChunk, max_samples: int) -> Iterator[AudioChunk]:
    """Yield consecutive parts of at most `max_samples` that cover every sample once."""
    if max_samples < 1:
        raise ValueError(f"max_samples must be positive, not {max_samples}")
    start, end = 0, chunk.num_samples
    while end - start > max_samples:
        earliest = start + (max_samples + 1) // 2
        latest = max(earliest, min(start + max_samples, end - PAUSE_SEARCH.min_last_samples))
        cut = best_pause(chunk, earliest, latest)
        yield chunk.part(start, cut)
        start = cut
    if end:
        yield chunk.part(start, end)


def speech_stretches(chunk: AudioChunk, min_pause: int, min_speech: int) -> list[Span]:
    """Return the stretches of speech between pauses, as positions.

    One with less speech than `min_speech` is joined to the neighbour that lies nearer in the recording.
    """
    runs = np.flatnonzero(np.diff(chunk.is_speech, prepend=False, append=False)).reshape(-1, 2) * STEP_SAMPLES
    stretches = [(start, min(stop, chunk.num_samples)) for start, stop in runs.tolist()]
    speech = [stop - start for start, stop in stretches]
    moments = chunk.on_timeline(runs)
    pauses = (moments[1:, 0] - moments[:-1, 1]).tolist()
    while True:
        joinable = [
            index
            for index, pause in enumerate(pauses)
            if pause < min_pause or min(speech[index], speech[index + 1]) < min_speech
        ]
        if not joinable:
            return stretches
        index = min(joinable, key=pauses.__getitem__)
        stretches[index : index + 2] = [(stretches[index][0], stretches[index + 1][1])]
        speech[index : index + 2] = [speech[index] + speech[index + 1]]
        del pauses[index]


def best_pause(chunk: AudioChunk, earliest: int, latest: int) -> int:
    """Return the position to cut at: where a long pause was left out, or else where it is quietest."""
    joint = chunk.edges[bisect_right(chunk.edges, latest, hi=len(chunk.spans)) - 1]
    if joint and joint >= earliest:
        return joint
    stretch = chunk.part(earliest, latest)
    return earliest + _middle_of_best_pause(stretch.samples(), stretch.speech())


def _middle_of_best_pause(samples: Samples, speech: Samples) -> int:
    """Find the quietest step, and return the position in the middle of the pause around it."""
    count = len(samples) // STEP_SAMPLES
    if not count:
        return len(samples)
    power = samples[: count * STEP_SAMPLES].reshape(count, STEP_SAMPLES).var(axis=1, dtype=np.float64)
    if not power.any():
        return len(samples)
    power += power.mean() * 10 ** (-PAUSE_SEARCH.depth_decibels / 10)
    levels = np.array([_decibels_around(power, width) for width in PAUSE_SEARCH.widths])
    loudness = levels.mean(axis=0) + PAUSE_SEARCH.speech_decibels * speech[:count]
    best = count - 1 - int(loudness[::-1].argmin())  # Of equals, the latest makes fewer windows.

    narrow = levels[0] + PAUSE_SEARCH.speech_decibels * speech[:count]
    loud = np.flatnonzero(narrow > narrow[best] + PAUSE_SEARCH.quiet_decibels)
    first = loud[loud < best].max(initial=-1) + 1
    stop = loud[loud > best].min(initial=count)
    return int(first + stop) * STEP_SAMPLES // 2


def _decibels_around(power: Samples, width: int) -> Samples:
    """Return the mean level of the `width` steps around each step."""
    # What lies beyond the ends is unseen, so it counts as speech.
    padded = np.pad(power, width // 2, constant_values=power.mean())
    decibels: Samples = 10 * np.log10(np.lib.stride_tricks.sliding_window_view(padded, width).mean(axis=1))
    return decibels
