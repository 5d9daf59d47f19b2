"""Decoded audio, in the one form that the rest of Stapes reads."""

import os
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000

Samples = NDArray[np.float32]

_SAMPLE_BYTES = 4


class Recording:
    """16 kHz mono float32 samples, in an array or in a file of raw samples that it then owns.

    `warnings` says in plain words what the source held that these samples do not.
    """

    def __init__(self, store: Samples | IO[bytes], warnings: list[str] | None = None) -> None:
        self._store = store
        self.warnings = warnings or []
        self.num_samples = (
            len(store) if isinstance(store, np.ndarray) else os.fstat(store.fileno()).st_size // _SAMPLE_BYTES
        )

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.num_samples / SAMPLE_RATE

    def read(self, start: int, stop: int) -> Samples:
        """A writable copy of `samples[start:stop]`. Several threads may read at once."""
        start, stop, _ = slice(start, stop).indices(self.num_samples)
        if isinstance(self._store, np.ndarray):
            return self._store[start:stop].astype(np.float32)
        samples = np.empty(max(stop - start, 0), np.float32)
        unfilled = samples.view(np.uint8).data
        while unfilled:  # One system call moves at most 2 GB.
            count = os.preadv(self._store.fileno(), [unfilled], stop * _SAMPLE_BYTES - len(unfilled))
            if not count:
                raise EOFError("the recording's file has shrunk")
            unfilled = unfilled[count:]
        return samples

    def close(self) -> None:
        if not isinstance(self._store, np.ndarray):
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
