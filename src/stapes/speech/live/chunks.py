"""A live session that is handed its audio chunk by chunk, and answers with FunASR's streaming fields."""

import math
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

import numpy as np

from stapes.audio.convert import to_float
from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE, Recording, Samples
from stapes.errors import InvalidRequestError
from stapes.speech.live.events import Event, Update, UtteranceEnded
from stapes.speech.live.session import LiveSession


def recording_chunks(recording: Recording, chunk_ms: int) -> Iterator[Samples]:
    size = chunk_ms * SAMPLE_RATE // 1000
    return (recording.read(start, start + size) for start in range(0, recording.num_samples, size))


def given_chunks(chunks: Iterable[Any], rate: int) -> Iterator[Samples]:
    reader = PcmReader(rate=rate)
    for chunk in chunks:
        if isinstance(chunk, bytes | bytearray | memoryview):
            yield reader.read(bytes(chunk))
            continue
        array = np.asarray(chunk)
        if not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)) or array.size != max(
            array.shape, default=0
        ):
            raise InvalidRequestError(
                "a chunk must be bytes of 16-bit PCM, or one channel of floats, int16 or int32", "audio"
            )
        if array.size:
            yield reader.resample(to_float(array.ravel()))
    yield reader.drain()


class ChunkedSession:
    """One that is `paced` reads less often when readings take longer than the audio lasts."""

    def __init__(self, session: LiveSession, *, paced: bool) -> None:
        self._session = session
        self._paced = paced
        self._fixed = self._tail = ""
        self._count = 0
        self._last, self._wait = 0.0, 0.0  # seconds of audio: at the last answer, and until the next

    async def add(self, samples: Samples) -> dict[str, Any] | None:
        session = self._session
        session.feed(samples)
        if math.ceil((session.seconds - self._last) * 1000) < max(
            session.options.chunk_ms, self._wait * 1000
        ):
            return None
        self._last, start = session.seconds, time.monotonic()
        answer = await self._answer(session.catch_up())
        self._wait = (time.monotonic() - start) * self._paced
        return answer

    async def finish(self) -> dict[str, Any]:
        answer = await self._answer(self._session.flush())
        return answer | {"is_final": True, "transcript": await self._session.take_transcript()}

    async def _answer(self, events: AsyncGenerator[Event]) -> dict[str, Any]:
        words, ends = [], []
        async for event in events:
            if isinstance(event, Update):
                self._fixed, self._tail = self._fixed + event.text, event.tail
                words += event.words
            elif isinstance(event, UtteranceEnded):
                ends.append(len(self._fixed))
        self._count += 1
        return {
            "text": self._fixed + self._tail,
            "fixed_text": self._fixed,
            "is_final": False,
            "chunk_idx": self._count,
            "audio_duration_ms": round(self._session.seconds * 1000),
            "words": words,
            "utterance_ends": ends,
        }
