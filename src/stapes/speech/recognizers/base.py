"""One decoding of one excerpt."""

import re
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk, Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.engine.messages import FinishReason
from stapes.speech.words import TokenWord, split_words


@dataclass(kw_only=True)
class Hypothesis:
    """Its cached properties are for use once it has finished."""

    excerpt: AudioChunk
    language: str | None
    temperature: float
    prompt_tokens: int
    had_context: bool
    tokens: list[int] = field(default_factory=list)
    token_bytes: list[bytes] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[int] = field(default_factory=list)  # positions in the excerpt, as in `Progress.times`
    no_speech: float = 0.0
    language_probability: float = 1.0
    finish: FinishReason | None = None
    # What the model wrote before `tokens` that is no part of the transcript, and what would close it.
    opening_tokens: tuple[int, ...] = ()
    closing: re.Pattern[str] | None = None

    @property
    def tokens_written(self) -> int:
        return len(self.opening_tokens) + len(self.tokens)

    @cached_property
    def words(self) -> list[TokenWord]:
        return split_words(self.token_bytes)

    @cached_property
    def avg_logprob(self) -> float:
        return fmean(self.logprobs) if self.logprobs else 0.0

    @cached_property
    def compression_ratio(self) -> float:
        text = b"".join(self.token_bytes).strip()
        return len(text) / len(zlib.compress(text))

    @cached_property
    def is_speech(self) -> NDArray[np.bool_]:
        """For every STEP_SAMPLES of the excerpt."""
        return self.excerpt.speech() >= 0.5

    def speech_seconds(self, start: int, stop: int) -> float:
        steps = np.count_nonzero(self.is_speech[start // STEP_SAMPLES : stop // STEP_SAMPLES])
        return int(steps) * STEP_SAMPLES / SAMPLE_RATE

    def part(self, tokens: Span, samples: Span) -> Self:
        """Some of its tokens, as the text of some of its samples."""
        kept, (start, stop) = slice(*tokens), samples
        return replace(
            self,
            excerpt=self.excerpt.part(start, stop),
            prompt_tokens=0 if start else self.prompt_tokens,
            tokens=self.tokens[kept],
            token_bytes=self.token_bytes[kept],
            logprobs=self.logprobs[kept],
            times=[min(max(time, start), stop) - start for time in self.times[tokens[0] : tokens[1] + 1]],
        )

    def tokens_in(self, words: int) -> int:
        """How many tokens its first `words` take."""
        return self.words[words - 1].stop if words > 0 else 0
