"""A recording that is still being made. Positions count from its start, though old samples are let go."""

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


class GrowingRecording(Recording):
    def __init__(self) -> None:
        super().__init__(np.empty(0, np.float32), np.zeros((1, 1024), np.uint8))
        self.rated_frames = 0
        self._held = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._first = -CONTEXT_SAMPLES  # the position of the first sample held
        self._arrived: list[Samples] = []  # since the last rating
        self._state = load_silero().new_state()
        self._peaks: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._archive: IO[bytes] | None = None

    def append(self, samples: Samples, *, archive: bool = False) -> None:
        if archive:
            self._write(samples)
        self._arrived.append(samples)
        self.num_samples += len(samples)

    def rate(self) -> None:
        """Detect speech in all whole frames. A part of a frame is taken to be like the frame before it."""
        self._held, self._arrived = np.concatenate([self._held, *self._arrived]), []
        first, last = self.rated_frames, self.num_samples // FRAME_SAMPLES
        if last == first:
            return
        if last >= self.speech.shape[1]:
            self.speech = np.pad(self.speech, ((0, 0), (0, last)))
        samples = self.read(first * FRAME_SAMPLES - CONTEXT_SAMPLES, last * FRAME_SAMPLES)
        frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        levels = []
        for peak in np.abs(frames).max(1).tolist():  # Only the past can set the level.
            self._peaks.append(peak)
            levels.append(max(self._peaks))
        self.speech[0, first:last] = speech_at_level(frames, np.array(levels, np.float32), self._state)
        self.speech[0, last], self.rated_frames = self.speech[0, last - 1], last

    def detect_afresh(self) -> None:
        """After a break in the audio. The detector would take the silence after half a word for speech."""
        self._state = load_silero().new_state()

    def read(self, start: int, stop: int, channel: int = 0) -> Samples:
        assert self._first <= start <= stop <= self._first + len(self._held)
        return self._held[start - self._first : stop - self._first].copy()

    def forget(self, before: int) -> None:
        before = min(before, self.rated_frames * FRAME_SAMPLES - CONTEXT_SAMPLES)
        if before > self._first:
            self._held, self._first = self._held[before - self._first :], before

    def archived(self) -> Recording | None:
        """What was appended with `archive`, in its place on the timeline. It stays ours to close."""
        return Recording(self._archive, self.speech[:, : self.rated_frames + 1]) if self._archive else None

    def _write(self, samples: Samples) -> None:
        try:
            self._archive = self._archive or tempfile.TemporaryFile()  # noqa: SIM115
            self._archive.seek(samples.itemsize * self.num_samples)
            self._archive.write(samples.tobytes())
            self._archive.flush()
            check_disk(self._archive, self._archive.tell())
        except OSError as error:
            raise no_room("the session's audio", error) from error

    def close(self) -> None:
        if self._archive:
            close_quickly(self._archive)
