"""Reading a chunk at a level that suits the models, whose features depend on it."""

from dataclasses import dataclass

import numpy as np

from stapes.audio.chunking import AudioChunk
from stapes.audio.recording import Samples


@dataclass(frozen=True)
class LevelPolicy:
    """When a chunk is rescaled. All are peak amplitudes."""

    min_peak: float = 0.02
    max_peak: float = 4.0
    target_peak: float = 0.5  # what a chunk outside that range is brought to
    silent_peak: float = 1e-6  # under this, there is only rounding noise to amplify


LEVEL = LevelPolicy()


def levelled_samples(chunk: AudioChunk) -> Samples:
    """Read the chunk, rescaled if it is very quiet or very loud."""
    samples = chunk.samples()
    peak = float(np.abs(samples).max())
    if peak > LEVEL.silent_peak and not LEVEL.min_peak <= peak <= LEVEL.max_peak:
        samples *= LEVEL.target_peak / peak
    return samples
