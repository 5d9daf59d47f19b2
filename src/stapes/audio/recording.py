"""Decoded audio, in the one form that the rest of Stapes reads."""

import os
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from stapes.offload import close_quickly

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


class Recording:
    """16 kHz float32 samples, in an array or in a file of raw samples that it then owns.

    There is one channel, unless the source's were kept apart; then they are interleaved. `speech` has a row
    per channel, with each frame's probability of speech in 255ths. `warnings` says in plain words what the
    source held that these samples do not.
    """

    def __init__(
        self, store: Samples | IO[bytes], speech: NDArray[np.uint8], warnings: list[str] | None = None
    ) -> None:
        self._store = store
        self.speech = speech
        self.channels = len(speech)
        self.warnings = warnings or []
        self.num_samples = stored_samples(store) // self.channels

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.num_samples / SAMPLE_RATE

    def read(self, start: int, stop: int, channel: int = 0) -> Samples:
        """A writable copy of `samples[start:stop]`. Several threads may read at once."""
        start, stop, _ = slice(start, stop).indices(self.num_samples)
        interleaved = read_samples(self._store, start * self.channels, max(stop, start) * self.channels)
        return np.ascontiguousarray(interleaved[channel :: self.channels])

    def close(self) -> None:
        if not isinstance(self._store, np.ndarray):
            close_quickly(self._store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
