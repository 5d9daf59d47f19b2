"""A recording that a live session is still appending to.

Positions count from its start, even after old samples have been dropped.
"""

import tempfile
from collections import deque
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stapes.audio.recording import FRAME_SAMPLES, Recording, Samples
from stapes.audio.vad import CONTEXT_SAMPLES, LEVEL_FRAMES, load_silero, speech_at_level
from stapes.errors import no_room
from stapes.utils.resources import check_disk
from stapes.utils.threads import close_quickly

_INITIAL_FRAMES = 1024  # Room for the speech probabilities of 33 s. It doubles whenever it is full.


class GrowingRecording(Recording):
    """One channel of live audio. After `append`, call `run_vad` to make the new samples readable."""

    def __init__(self) -> None:
        super().__init__(np.empty(0, np.float32), np.zeros((1, _INITIAL_FRAMES), np.uint8))
        self.vad_frames = 0  # the frames that speech detection has scored
        self._power = np.zeros((1, _INITIAL_FRAMES), np.float32)
        self._buffer = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._buffer_start = -CONTEXT_SAMPLES  # the position of the first sample held
        self._pending: list[Samples] = []  # samples that speech detection has not seen
        self._state = load_silero().new_state()
        self._peaks: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._archive: IO[bytes] | None = None

    def append(self, samples: Samples, *, archive: bool = False) -> None:
        """Add samples. With `archive`, they are also written to a file, which `archived` reads."""
        if archive:
            self._write(samples)
        self._pending.append(samples)
        self.num_samples += len(samples)

    def run_vad(self) -> None:
        """Detect speech in all whole frames. A last partial frame gets the probability of the one before."""
        self._buffer, self._pending = np.concatenate([self._buffer, *self._pending]), []
        first, last = self.vad_frames, self.num_samples // FRAME_SAMPLES
        if last == first:
            return
        if last >= self.speech.shape[1]:
            self.speech = np.pad(self.speech, ((0, 0), (0, last)))
            self._power = np.pad(self._power, ((0, 0), (0, last)))
        samples = self.read(first * FRAME_SAMPLES - CONTEXT_SAMPLES, last * FRAME_SAMPLES)
        frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        self._power[0, first:last] = frames[:, CONTEXT_SAMPLES:].var(1)
        levels = []
        for peak in np.abs(frames).max(1).tolist():  # In a live stream, only the past sets the level.
            self._peaks.append(peak)
            levels.append(max(self._peaks))
        self.speech[0, first:last] = speech_at_level(frames, np.array(levels, np.float32), self._state)
        self.speech[0, last], self.vad_frames = self.speech[0, last - 1], last

    def reset_vad(self) -> None:
        """Reset the detector after a break in the audio.

        Otherwise it would take the silence after half a word for speech.
        """
        self._state = load_silero().new_state()

    def read(self, start: int, stop: int, channel: int = 0) -> Samples:
        assert self._buffer_start <= start <= stop <= self._buffer_start + len(self._buffer)
        return self._buffer[start - self._buffer_start : stop - self._buffer_start].copy()

    def frame_power(self) -> Samples:
        return self._power[:, : self.vad_frames]

    def discard_before(self, position: int) -> None:
        """Drop the samples before `position`, except those that speech detection still needs."""
        before = min(position, self.vad_frames * FRAME_SAMPLES - CONTEXT_SAMPLES)
        if before > self._buffer_start:
            self._buffer, self._buffer_start = self._buffer[before - self._buffer_start :], before

    def archived(self) -> Recording | None:
        """The samples that were appended with `archive`, at their positions. `close` closes their file."""
        return Recording(self._archive, self.speech[:, : self.vad_frames + 1]) if self._archive else None

    def _write(self, samples: Samples) -> None:
        try:
            if self._archive is None:
                self._archive = tempfile.TemporaryFile()  # noqa: SIM115
            self._archive.seek(samples.itemsize * self.num_samples)
            self._archive.write(samples.tobytes())
            self._archive.flush()
            check_disk(self._archive, self._archive.tell())
        except OSError as error:
            raise no_room("the session's audio", error) from error

    def close(self) -> None:
        if self._archive:
            close_quickly(self._archive)
