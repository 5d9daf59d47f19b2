"""Transcribing many recordings in shared batches."""

import asyncio
from collections.abc import Awaitable, Callable

from stapes.audio.recording import Recording
from stapes.speech.options import TranscriptionOptions
from stapes.speech.transcript import Transcript
from stapes.speech.transcription.transcriber import OnProgress, Transcriber

# A `BulkTranscriber` keeps this much audio decoded for each window of a full batch: the window, and half
# of the next, at Whisper's 30 s.
_SECONDS_AHEAD_PER_WINDOW = 45


class BulkTranscriber:
    """Transcribes many recordings, and opens each only when there is work for it, `openers` at a time.

    So short recordings share batches, while a folder of long ones is not all decoded to disk at once.
    """

    def __init__(self, transcriber: Transcriber, on_progress: OnProgress | None, openers: int = 1) -> None:
        self._transcriber = transcriber
        self._on_progress = on_progress
        self._opening = asyncio.Semaphore(openers)
        self._progressed = asyncio.Event()
        self._seconds_left: dict[Recording, float] = {}

    async def transcribe(
        self, open_recording: Callable[[], Awaitable[Recording]], options: TranscriptionOptions
    ) -> Transcript:
        """Wait until more audio is needed, then open a recording and transcribe it."""
        async with self._opening:
            while self._has_enough_work(options):
                self._progressed.clear()
                await self._progressed.wait()
            recording = await open_recording()
            self._seconds_left[recording] = recording.duration

        def on_progress(seconds: float, duration: float) -> None:
            self._seconds_left[recording] -= seconds
            self._progressed.set()
            if self._on_progress is not None:
                self._on_progress(seconds, duration)

        try:
            with recording:
                return await self._transcriber.transcribe(recording, options, on_progress)
        finally:
            del self._seconds_left[recording]
            self._progressed.set()

    def _has_enough_work(self, options: TranscriptionOptions) -> bool:
        batch_size = self._transcriber.recognizer.full_batch_size
        # Conditioned windows run one at a time, so only several recordings can fill a batch.
        if options.condition_on_previous_text and len(self._seconds_left) < batch_size:
            return False
        return sum(self._seconds_left.values()) > batch_size * _SECONDS_AHEAD_PER_WINDOW
