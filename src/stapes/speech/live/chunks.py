"""A live session that is handed its audio chunk by chunk, and answers with FunASR's streaming fields."""

import math
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stapes.audio.convert import to_float
from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE, Recording, Samples
from stapes.errors import InvalidRequestError
from stapes.speech.live.events import Event, Update, UtteranceEnded
from stapes.speech.live.session import LiveSession
from stapes.speech.transcript import Word


def recording_chunks(recording: Recording, chunk_ms: int) -> Iterator[Samples]:
    """Read a whole recording in chunks, as if it were arriving live."""
    size = chunk_ms * SAMPLE_RATE // 1000
    return (recording.read(start, start + size) for start in range(0, recording.num_samples, size))


def resampled_chunks(chunks: Iterable[Any], rate: int) -> Iterator[Samples]:
    """Turn a caller's chunks, which are arrays or bytes of 16-bit PCM at `rate`, into 16 kHz samples."""
    reader = PcmReader(rate=rate)
    for chunk in chunks:
        if isinstance(chunk, bytes | bytearray | memoryview):
            yield reader.read(bytes(chunk))
            continue
        array = np.asarray(chunk)
        holds_samples = array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)
        is_one_channel = array.size == max(array.shape, default=0)
        if not (holds_samples and is_one_channel):
            raise InvalidRequestError(
                "a chunk must be bytes of 16-bit PCM, or one channel of floats, int16 or int32", "audio"
            )
        if array.size:
            yield reader.resample(to_float(array.ravel()))
    yield reader.drain()


class ChunkedSession:
    """Answers with all text so far, after every `chunk_ms` of audio.

    A `paced` one answers less often when a pass takes longer than that, so as not to fall behind.
    """

    def __init__(self, session: LiveSession, *, paced: bool) -> None:
        self._session = session
        self._paced = paced
        self._fixed_text = self._tail = ""
        self._num_answers = 0
        self._answered_at = 0.0  # seconds of audio
        self._min_interval = 0.0  # seconds of audio until the next answer

    async def add(self, samples: Samples) -> dict[str, Any] | None:
        """Feed a chunk, and return an answer if one is due."""
        session = self._session
        session.feed(samples)
        new_ms = math.ceil((session.seconds - self._answered_at) * 1000)
        if new_ms < max(session.options.chunk_ms, self._min_interval * 1000):
            return None
        self._answered_at, started = session.seconds, time.monotonic()
        answer = await self._answer(session.catch_up())
        if self._paced:
            self._min_interval = time.monotonic() - started
        return answer

    async def finish(self, audio_warnings: Sequence[str] = ()) -> dict[str, Any]:
        """Return the final answer, which has the transcript too."""
        answer = await self._answer(self._session.flush())
        transcript = await self._session.take_transcript()
        transcript = replace(transcript, warnings=[*audio_warnings, *transcript.warnings])
        return answer | {"is_final": True, "transcript": transcript, "warnings": transcript.warnings}

    async def _answer(self, events: AsyncGenerator[Event]) -> dict[str, Any]:
        words: list[Word] = []
        utterance_ends = []
        async for event in events:
            if isinstance(event, Update):
                self._fixed_text, self._tail = self._fixed_text + event.text, event.tail
                words += event.words
            elif isinstance(event, UtteranceEnded):
                utterance_ends.append(len(self._fixed_text))
        self._num_answers += 1
        return {
            "text": self._fixed_text + self._tail,
            "fixed_text": self._fixed_text,
            "is_final": False,
            "chunk_idx": self._num_answers,
            "audio_duration_ms": round(self._session.seconds * 1000),
            "words": words,
            "utterance_ends": utterance_ends,
        }
