"""What a window hands on: text that is final, and the warnings that go with it."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np

from stapes.audio.chunking import Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech import quality
from stapes.speech.coverage import splits_a_word
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job


class Delivery:
    def __init__(self, job: Job, *, has_context: bool) -> None:
        self._job = job
        self._has_context = has_context
        self._passages: asyncio.Queue[tuple[Hypothesis, bool] | None] = asyncio.Queue()
        self._previous: Hypothesis | None = None
        self._warnings: list[tuple[float, float, str]] = []
        self.streamed: Hypothesis | None = None  # the part of the passage in hand that has gone out
        self.doubtful = False

    async def passages(self) -> AsyncIterator[tuple[Hypothesis, bool]]:
        """Each with whether it is complete. One that is not is the beginning of the next."""
        while item := await self._passages.get():
            yield item

    def close(self) -> None:
        self._passages.put_nowait(None)

    @property
    def warnings(self) -> list[str]:
        in_order = sorted(self._warnings, key=lambda warning: warning[0])
        return [f"{start:.1f} s to {stop:.1f} s: {message}" for start, stop, message in in_order]

    @property
    def streamed_tokens(self) -> int:
        return len(self.streamed.tokens) if self.streamed else 0

    def streamed_words(self, passage: Hypothesis) -> int:
        return sum(word.first < self.streamed_tokens for word in passage.words)

    def stream(self, unfinished: Hypothesis) -> None:
        trusted = quality.trusted_length(unfinished.tokens, unfinished.logprobs)
        if trusted > self.streamed_tokens:
            self.streamed = unfinished.part((0, trusted), (0, unfinished.excerpt.num_samples))
            self._passages.put_nowait((self.streamed, False))

    def give(self, passage: Hypothesis) -> None:
        if self._previous and not self.streamed and splits_a_word(self._previous, passage):
            passage = passage.part(
                (passage.tokens_in(1), len(passage.tokens)), (0, passage.excerpt.num_samples)
            )
        if reason := quality.remaining_doubt(passage):
            self.doubt(passage, reason)
        if self._has_context and not passage.had_context:
            self.warn(
                passage, "decoded without the prompt, hotwords and earlier text, as it failed with them"
            )
        self._job.settle_language(passage)
        self._previous, self.streamed = passage, None
        self._passages.put_nowait((passage, True))

    def doubt(self, passage: Hypothesis, message: str) -> None:
        self.doubtful = True
        self.warn(passage, message)

    def warn(self, passage: Hypothesis, message: str, positions: Span | None = None) -> None:
        samples = passage.excerpt.on_timeline(np.array(positions or (0, passage.excerpt.num_samples)))
        self._warnings.append((samples[0] / SAMPLE_RATE, samples[1] / SAMPLE_RATE, message))
