"""Audio that exercises an engine without letting it cache any timed clip."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.audio import SAMPLE_RATE, decode_audio, write_wav
from stapes.audio.manifest import Clip

# A copy and its delay fit in one window, so a long clip does not make the warm-up long.
_MAX_SECONDS = 20


def write_altered_copies(clip: Clip, count: int, folder: Path) -> list[Clip]:
    """Each copy has its own delay and gain, so its bytes, samples and features are all new."""
    with clip.audio.open("rb") as file:
        samples = decode_audio(file)[: _MAX_SECONDS * SAMPLE_RATE]
    copies = []
    for index in range(count):
        altered = np.pad(samples, (997 * (index + 1), 0)) * 0.9 ** (index + 1)
        path = folder / f"warm-up-{index}.wav"
        write_wav(altered, path)
        copies.append(replace(clip, audio=path, duration=len(altered) / SAMPLE_RATE))
    return copies
