"""Decoded audio, in the one form that the rest of Stapes reads."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import IO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stapes.utils.threads import close_quickly

SAMPLE_RATE = 16000
# Speech is detected in frames of this length.
FRAME_SAMPLES = 512

Samples = NDArray[np.float32]

_SAMPLE_BYTES = 4


def stored_samples(store: Samples | IO[bytes]) -> int:
    return len(store) if isinstance(store, np.ndarray) else os.fstat(store.fileno()).st_size // _SAMPLE_BYTES


def read_samples(store: Samples | IO[bytes], start: int, stop: int) -> Samples:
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
    """16 kHz float32 samples, in an array or in a file of raw samples that it then owns.

    There is one channel, unless the source's were kept apart; then they are interleaved. `speech` has a row
    per channel, with each stored frame's probability of speech in 255ths. `warnings` says in plain words what
    the source held that these samples do not.

    Positions count samples on the timeline, which is longer than the store by its `omissions`.
    """

    def __init__(
        self,
        store: Samples | IO[bytes],
        speech: NDArray[np.uint8],
        warnings: list[str] | None = None,
        omissions: Sequence[Omission] = (),
    ) -> None:
        self._store = store
        self.speech = speech
        self.channels = len(speech)
        self.warnings = warnings or []
        # The omissions cut the store into stretches. Each has its first stored sample, and the number of
        # samples that were omitted before it.
        self._firsts = [0, *(omission.before_frame * FRAME_SAMPLES for omission in omissions)]
        self._shifts = [0, *accumulate(omission.frames * FRAME_SAMPLES for omission in omissions)]
        self._starts = np.add(self._firsts, self._shifts)  # on the timeline
        self.num_samples = stored_samples(store) // self.channels + self._shifts[-1]

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.num_samples / SAMPLE_RATE

    @property
    def num_stored(self) -> int:
        """The samples of one channel, without the omissions."""
        return self.num_samples - self._shifts[-1]

    def spans_of(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where the stored samples from `start` to `stop` lie on the timeline."""
        first, last = bisect_right(self._firsts, start), bisect_left(self._firsts, stop)
        cuts = pairwise([start, *self._firsts[first:last], stop])
        return [(a + self._shifts[i], b + self._shifts[i]) for i, (a, b) in enumerate(cuts, first - 1)]

    def stored_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The stored sample at each position. One within an omission gives the first after it."""
        if len(self._firsts) == 1:
            return positions
        stretches = np.searchsorted(self._starts, positions, "right") - 1
        ends = np.array([*self._firsts[1:], self.num_stored])
        stored: NDArray[np.int64] = np.minimum(positions - np.take(self._shifts, stretches), ends[stretches])
        return stored

    def read(self, start: int, stop: int, channel: int = 0) -> Samples:
        """A writable copy of `samples[start:stop]`, with omissions as zeros. Threads may read at once."""
        start, stop, _ = slice(start, stop).indices(self.num_samples)
        stop = max(stop, start)
        first, last = self.stored_at(np.array([start, stop])).tolist()
        interleaved = read_samples(self._store, first * self.channels, last * self.channels)
        stored = np.ascontiguousarray(interleaved[channel :: self.channels])
        if len(stored) == stop - start:
            return stored
        samples, taken = np.zeros(stop - start, np.float32), 0
        for a, b in self.spans_of(first, last):
            samples[a - start : b - start] = stored[taken : taken + b - a]
            taken += b - a
        return samples

    def close(self) -> None:
        if not isinstance(self._store, np.ndarray):
            close_quickly(self._store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
