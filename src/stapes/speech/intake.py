"""Taking in many recordings in order, no faster than they are transcribed."""

import asyncio
from collections.abc import Callable

from stapes.audio.recording import Recording
from stapes.speech.options import SpeechOptions
from stapes.speech.pipeline import OnProgress, Transcriber
from stapes.speech.transcript import Transcript

_SECONDS_AHEAD_PER_WINDOW = 45


class Intake:
    """Short recordings share batches, while a folder of long ones is not all decoded to disk at once."""

    def __init__(
        self, transcriber: Transcriber, options: SpeechOptions, on_progress: OnProgress | None
    ) -> None:
        self._transcriber = transcriber
        self._options = options
        self._on_progress = on_progress
        self._turn = asyncio.Lock()
        self._eased = asyncio.Event()
        self._unfinished: dict[Recording, float] = {}  # seconds

    async def transcribe(self, read: Callable[[SpeechOptions], Recording]) -> Transcript:
        """`read` runs on a thread, and is given the options, which choose the track and channels."""
        async with self._turn:
            while self._is_full():
                self._eased.clear()
                await self._eased.wait()
            recording = await asyncio.to_thread(read, self._options)
            self._unfinished[recording] = recording.duration

        def advance(seconds: float, duration: float) -> None:
            self._unfinished[recording] -= seconds
            self._eased.set()
            if self._on_progress is not None:
                self._on_progress(seconds, duration)

        try:
            with recording:
                return await self._transcriber.transcribe(recording, self._options, advance)
        finally:
            del self._unfinished[recording]
            self._eased.set()

    def _is_full(self) -> bool:
        windows = self._transcriber.most_windows
        # Conditioned windows run one at a time, so only several recordings can fill a batch.
        if self._options.condition_on_previous_text and len(self._unfinished) < windows:
            return False
        return sum(self._unfinished.values()) > windows * _SECONDS_AHEAD_PER_WINDOW
