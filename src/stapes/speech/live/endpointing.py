"""Where utterances begin and end, found as the frames are rated."""

from stapes.audio.chunking import RELEASE, SpeechFilter
from stapes.audio.growing import GrowingRecording
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE


class Endpoints:
    def __init__(self, audio: GrowingRecording, keep: SpeechFilter) -> None:
        self._audio = audio
        self.keep = keep
        self._frame = 0  # the next to look at
        self._last_speech: int | None = None  # the frame after it
        self.floor = 0  # no utterance may begin before this

    @property
    def _padding(self) -> int:
        return self.keep.padding_ms * SAMPLE_RATE // 1000

    @property
    def earliest_start(self) -> int:
        return max(self._frame * FRAME_SAMPLES - self._padding, self.floor)

    @property
    def _silence(self) -> int:
        return max(self.keep.silence_ms * SAMPLE_RATE // 1000, FRAME_SAMPLES)

    @property
    def resumes_until(self) -> int | None:
        """After an end that a shorter silence has caused: until when speech belongs to the same utterance."""
        deadline = (self._last_speech or 0) * FRAME_SAMPLES + self._silence
        return deadline if self._last_speech and deadline > self._frame * FRAME_SAMPLES else None

    def find_start(self, limit: int) -> int | None:
        while self._frame < limit // FRAME_SAMPLES:
            if self._audio.speech[0, self._frame] >= 255 * self.keep.threshold:
                return self.earliest_start
            self._frame += 1
        return None

    def find_end(self, limit: int, longest_silence: int) -> int | None:
        silence = min(self._silence, longest_silence)
        while self._frame < limit // FRAME_SAMPLES:
            # Only unbroken speech goes on below the threshold, or a murmur could hold an utterance open.
            needed = self.keep.threshold * (RELEASE if self._last_speech == self._frame else 1)
            is_speech = self._audio.speech[0, self._frame] >= 255 * needed
            self._frame += 1
            if is_speech:
                self._last_speech = self._frame
            elif self._last_speech and (self._frame - self._last_speech) * FRAME_SAMPLES >= silence:
                return self._last_speech * FRAME_SAMPLES + min(self._padding, silence)
        return None

    def restart(self, position: int) -> None:
        self.floor, self._last_speech = position, None
        self._frame = max(self._frame, -(-position // FRAME_SAMPLES))
