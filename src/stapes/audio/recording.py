"""Decoded audio, in the one form that the rest of Stapes reads."""

import copy
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import IO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stapes.utils.threads import close_quickly

SAMPLE_RATE = 16000
# Speech is detected in frames of this length, 32 ms, which Silero requires at 16 kHz.
FRAME_SAMPLES = 512

Samples = NDArray[np.float32]

_SAMPLE_BYTES = 4
_BLOCK_FRAMES = 512  # measured at a time, which bounds the memory


def stored_samples(store: Samples | IO[bytes]) -> int:
    """The number of samples in an array or a file, over all its channels."""
    return len(store) if isinstance(store, np.ndarray) else os.fstat(store.fileno()).st_size // _SAMPLE_BYTES


def read_samples(store: Samples | IO[bytes], start: int, stop: int) -> Samples:
    """Copy samples out of an array or a file. The file's position is not used, so threads may share it."""
    if isinstance(store, np.ndarray):
        return store[start:stop].astype(np.float32)
    samples = np.empty(stop - start, np.float32)
    unfilled = samples.view(np.uint8).data
    while unfilled:  # One system call moves at most 2 GB.
        count = os.preadv(store.fileno(), [unfilled], stop * _SAMPLE_BYTES - len(unfilled))
        if not count:
            raise EOFError("the recording's file has shrunk")
        unfilled = unfilled[count:]
    return samples


class Omission(NamedTuple):
    """Frames of the timeline that have no audio, and take no room in the store."""

    before_frame: int  # counted in stored frames
    frames: int


class Recording:
    """16 kHz float32 samples, in an array or in a file of raw samples that the recording then owns.

    There is one channel, unless the source's were kept separate; then they are interleaved. `speech` has a
    row per channel, with each stored frame's probability of speech in 255ths. `warnings` says in plain words
    what the source held that these samples do not. The decoder pool sets `audio_track` to the number of the
    file's track if a player might play another one.

    Positions count samples on the timeline, which is longer than the store by its `omissions`.
    """

    def __init__(
        self,
        store: Samples | IO[bytes],
        speech: NDArray[np.uint8],
        warnings: list[str] | None = None,
        omissions: Sequence[Omission] = (),
        audio_track: int | None = None,
    ) -> None:
        self._store = store
        self.speech = speech
        self.channels = len(speech)
        self.warnings = warnings or []
        self.audio_track = audio_track
        self._silenced: NDArray[np.bool_] | None = None  # for each channel and stored frame
        # The omissions cut the store into segments. Each has its first stored sample, and the number of
        # samples that were omitted before it.
        self._stored_starts = [0, *(omission.before_frame * FRAME_SAMPLES for omission in omissions)]
        self._omitted_before = [0, *accumulate(omission.frames * FRAME_SAMPLES for omission in omissions)]
        self._timeline_starts = np.add(self._stored_starts, self._omitted_before)
        self.num_samples = stored_samples(store) // self.channels + self._omitted_before[-1]

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.num_samples / SAMPLE_RATE

    @property
    def num_stored(self) -> int:
        """The samples of one channel, without the omissions."""
        return self.num_samples - self._omitted_before[-1]

    def spans_of(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where the stored samples from `start` to `stop` lie on the timeline."""
        first, last = bisect_right(self._stored_starts, start), bisect_left(self._stored_starts, stop)
        cuts = pairwise([start, *self._stored_starts[first:last], stop])
        return [
            (a + self._omitted_before[i], b + self._omitted_before[i])
            for i, (a, b) in enumerate(cuts, first - 1)
        ]

    def stored_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Map timeline positions to stored samples. One in an omission gives the first sample after it."""
        if len(self._stored_starts) == 1:
            return positions
        segments = np.searchsorted(self._timeline_starts, positions, "right") - 1
        ends = np.array([*self._stored_starts[1:], self.num_stored])
        stored: NDArray[np.int64] = np.minimum(
            positions - np.take(self._omitted_before, segments), ends[segments]
        )
        return stored

    def read(self, start: int, stop: int, channel: int = 0) -> Samples:
        """A writable copy of `samples[start:stop]`, with omissions as zeros. Threads may read at once."""
        start, stop, _ = slice(start, stop).indices(self.num_samples)
        stop = max(stop, start)
        first, last = self.stored_at(np.array([start, stop])).tolist()
        interleaved = read_samples(self._store, first * self.channels, last * self.channels)
        stored = np.ascontiguousarray(interleaved[channel :: self.channels])
        if self._silenced is not None:
            stored[self._silenced[channel, np.arange(first, last) // FRAME_SAMPLES]] = 0
        if len(stored) == stop - start:
            return stored
        samples, taken = np.zeros(stop - start, np.float32), 0
        for a, b in self.spans_of(first, last):
            samples[a - start : b - start] = stored[taken : taken + b - a]
            taken += b - a
        return samples

    def frame_power(self) -> Samples:
        """Measure the mean square of each whole stored frame, in a row per channel. It reads all samples."""
        power = np.empty((self.channels, self.num_stored // FRAME_SAMPLES), np.float32)
        frame_size = FRAME_SAMPLES * self.channels
        for first in range(0, power.shape[1], _BLOCK_FRAMES):
            last = min(first + _BLOCK_FRAMES, power.shape[1])
            block = read_samples(self._store, first * frame_size, last * frame_size)
            frames = block.reshape(-1, FRAME_SAMPLES, self.channels).transpose(2, 0, 1)
            power[:, first:last] = np.ascontiguousarray(frames).var(2)
        if self._silenced is not None:
            power[self._silenced[:, : power.shape[1]]] = 0
        return power

    def silenced(self, frames: NDArray[np.bool_]) -> Self:
        """Return a view in which the marked frames of each channel are silent. Close only the original."""
        view = copy.copy(self)
        view._silenced = np.pad(frames, ((0, 0), (0, self.speech.shape[1] - frames.shape[1])), "edge")
        view.speech = np.where(view._silenced, np.uint8(0), self.speech)
        return view

    def close(self) -> None:
        if not isinstance(self._store, np.ndarray):
            close_quickly(self._store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
