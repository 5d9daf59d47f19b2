"""Where in a recording somebody speaks."""

from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stapes.audio.recording import FRAME_SAMPLES, Samples, read_samples, stored_samples
from stapes.audio.silero import CONTEXT_SAMPLES, load_silero

_BLOCK_FRAMES = 512
# The detector misses quiet speech, so each frame is brought to a usual level, going by the peak within
# two seconds of it. Three steps of 16-bit audio is the quietest peak that is raised in full.
LEVEL_FRAMES = 62
_QUIETEST_PEAK, _USUAL_PEAKS = 1e-4, (0.25, 1.0)


def detect_speech(store: Samples | IO[bytes], channels: int = 1) -> NDArray[np.uint8]:
    """`Recording.speech` for stored samples, of which only a block is held at a time."""
    silero = load_silero()
    length = stored_samples(store) // channels
    speech = np.empty((channels, -(-length // FRAME_SAMPLES)), np.uint8)
    states = [silero.new_state() for _ in range(channels)]
    for first in range(0, speech.shape[1], _BLOCK_FRAMES):
        last = min(first + _BLOCK_FRAMES, speech.shape[1])
        start = (first - LEVEL_FRAMES) * FRAME_SAMPLES - CONTEXT_SAMPLES
        stop = (last + LEVEL_FRAMES) * FRAME_SAMPLES
        block = read_samples(store, max(start, 0) * channels, min(stop, length) * channels)
        for channel, state in enumerate(states):
            samples = np.pad(block[channel::channels], (max(-start, 0), max(stop - length, 0)))
            frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
            peaks = sliding_window_view(np.abs(frames).max(1), 2 * LEVEL_FRAMES + 1).max(1)
            speech[channel, first:last] = speech_at_level(frames[LEVEL_FRAMES:-LEVEL_FRAMES], peaks, state)
    return speech


def speech_at_level(frames: Samples, peaks: Samples, state: Samples) -> Samples:
    """In 255ths. `peaks` are those of the audio around each frame."""
    peaks = np.maximum(peaks, _QUIETEST_PEAK)
    return (load_silero()(frames * (peaks.clip(*_USUAL_PEAKS) / peaks)[:, None], state) * 255).round()


def warm_up() -> None:
    """Load the detector, and use as much memory as any recording will."""
    detect_speech(np.zeros(_BLOCK_FRAMES * FRAME_SAMPLES, np.float32))
