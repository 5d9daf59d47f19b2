"""Finding where utterances begin and end, as the speech detector rates each frame."""

import math

from stapes.audio.chunking import RELEASE_RATIO, SPEECH_SCALE, SpeechFilter
from stapes.audio.growing import GrowingRecording
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE


class Endpointer:
    """Looks at each frame once. Positions count samples from the start of the session."""

    def __init__(self, audio: GrowingRecording, speech_filter: SpeechFilter) -> None:
        self._audio = audio
        self._frame = 0  # the next to look at
        self._speech_end: int | None = None  # the frame after the last that had speech
        self.floor = 0  # no utterance may begin before this
        self.set_filter(speech_filter)

    def set_filter(self, speech_filter: SpeechFilter) -> None:
        self._threshold = speech_filter.threshold
        self._padding = speech_filter.padding_ms * SAMPLE_RATE // 1000
        self._silence = max(speech_filter.silence_ms * SAMPLE_RATE // 1000, FRAME_SAMPLES)

    @property
    def earliest_start(self) -> int:
        """Where an utterance would begin if the next frame had speech."""
        return max(self._frame * FRAME_SAMPLES - self._padding, self.floor)

    @property
    def resume_deadline(self) -> int | None:
        """After an end that `max_pause` has caused: until when speech belongs to the same utterance."""
        if not self._speech_end:
            return None
        deadline = self._speech_end * FRAME_SAMPLES + self._silence
        return deadline if deadline > self._frame * FRAME_SAMPLES else None

    def find_start(self, limit: int) -> int | None:
        """Return where the next utterance begins, if speech comes before `limit`."""
        while self._frame < limit // FRAME_SAMPLES:
            if self._reaches(self._threshold):
                return self.earliest_start
            self._frame += 1
        return None

    def find_end(self, limit: int, max_pause: int | None) -> int | None:
        """Return where the speech ends, if the filter's silence or `max_pause` is complete before `limit`."""
        silence = self._silence if max_pause is None else min(self._silence, max_pause)
        while self._frame < limit // FRAME_SAMPLES:
            # Only unbroken speech goes on below the threshold, or a murmur could hold an utterance open.
            is_unbroken = self._speech_end == self._frame
            is_speech = self._reaches(self._threshold * RELEASE_RATIO if is_unbroken else self._threshold)
            self._frame += 1
            if is_speech:
                self._speech_end = self._frame
            elif self._speech_end and (self._frame - self._speech_end) * FRAME_SAMPLES >= silence:
                return self._speech_end * FRAME_SAMPLES + min(self._padding, silence)
        return None

    def restart(self, position: int) -> None:
        """Look for a new utterance, from `position` on."""
        self.floor, self._speech_end = position, None
        self._frame = max(self._frame, math.ceil(position / FRAME_SAMPLES))

    def _reaches(self, probability: float) -> bool:
        return bool(self._audio.speech[0, self._frame] >= SPEECH_SCALE * probability)
