"""Transcribing many recordings in shared batches."""

import asyncio
from collections.abc import Callable

from stapes.audio.recording import Recording
from stapes.speech.options import TranscriptionOptions
from stapes.speech.transcript import Transcript
from stapes.speech.transcription.transcriber import OnProgress, Transcriber

# A `BulkTranscriber` keeps this much audio decoded for each window of a full batch: the window, and half
# of the next, at Whisper's 30 s.
_SECONDS_AHEAD_PER_WINDOW = 45


class BulkTranscriber:
    """Transcribes many recordings with the same options, and opens each only when there is work for it.

    So short recordings share batches, while a folder of long ones is not all decoded to disk at once.
    """

    def __init__(
        self, transcriber: Transcriber, options: TranscriptionOptions, on_progress: OnProgress | None
    ) -> None:
        self._transcriber = transcriber
        self._options = options
        self._on_progress = on_progress
        self._opening = asyncio.Lock()
        self._progressed = asyncio.Event()
        self._seconds_left: dict[Recording, float] = {}

    async def transcribe(self, open_recording: Callable[[TranscriptionOptions], Recording]) -> Transcript:
        """Wait until more audio is needed, then open a recording and transcribe it.

        `open_recording` runs on a thread. It is given the options, which choose the track and the channels.
        """
        async with self._opening:
            while self._has_enough_work():
                self._progressed.clear()
                await self._progressed.wait()
            recording = await asyncio.to_thread(open_recording, self._options)
            self._seconds_left[recording] = recording.duration

        def on_progress(seconds: float, duration: float) -> None:
            self._seconds_left[recording] -= seconds
            self._progressed.set()
            if self._on_progress is not None:
                self._on_progress(seconds, duration)

        try:
            with recording:
                return await self._transcriber.transcribe(recording, self._options, on_progress)
        finally:
            del self._seconds_left[recording]
            self._progressed.set()

    def _has_enough_work(self) -> bool:
        batch_size = self._transcriber.recognizer.full_batch_size
        # Conditioned windows run one at a time, so only several recordings can fill a batch.
        if self._options.condition_on_previous_text and len(self._seconds_left) < batch_size:
            return False
        return sum(self._seconds_left.values()) > batch_size * _SECONDS_AHEAD_PER_WINDOW
