"""The audio of a dictation, written into its job as it is spoken."""

import io
import os
import threading
from contextlib import ExitStack, suppress

from stapes.audio.recording import SAMPLE_RATE, Samples
from stapes.errors import UnavailableError
from stapes.server.errors import NoRoomError
from stapes.server.jobs.store import JobStore, Submission
from stapes.server.jobs.wav import SAMPLE_BYTES, wav_data, wav_header
from stapes.speech.transcript import Transcript

# Room is booked this far ahead, and the file is synced as often. So a power cut loses no more than this.
_BOOKED_SAMPLES = 5 * SAMPLE_RATE


class Tape:
    """A job that no server runs until the tape is closed or its process ends. Every method blocks.

    If it has no transcript by then, it is an unfinished job like any other, and its audio is transcribed.
    """

    def __init__(self, store: JobStore, submission: Submission) -> None:
        self._store, self._claim = store, ExitStack()
        self._lock = threading.Lock()  # A cancelled session may close the tape while a write is under way.
        self._num_samples = self._booked = 0
        empty = io.BytesIO(wav_header(0))
        self.job, self._file = self._claim.enter_context(store.add_claimed(submission, empty))
        store.set_status(self.job, "running")

    def append(self, samples: Samples) -> None:
        with self._lock:
            try:
                if self._num_samples + len(samples) > self._booked:
                    os.fsync(self._file.fileno())
                    self._book(self._num_samples + len(samples) + _BOOKED_SAMPLES)
                self._file.write(wav_data(samples))
                self._file.flush()
                self._num_samples += len(samples)
                os.pwrite(self._file.fileno(), wav_header(self._num_samples), 0)
            except OSError as error:
                raise NoRoomError(f"the dictation cannot be stored: {error.strerror}") from None

    def _book(self, total: int) -> None:
        size, duration = (total - self._booked) * SAMPLE_BYTES, self._num_samples / SAMPLE_RATE
        if not self._store.grow(self.job, size, duration):
            raise UnavailableError("the dictation's job has been stopped or deleted")
        self._booked = total

    def close(self, transcript: Transcript | None = None) -> None:
        with self._lock, suppress(OSError), self._claim:
            if not self._file.closed:
                os.fsync(self._file.fileno())
                with suppress(NoRoomError, UnavailableError):
                    self._book(self._num_samples)
                if transcript:
                    self._store.complete(self.job, transcript)
