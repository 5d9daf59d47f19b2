"""What the windows of one channel share, and how each of them asks the engine for a passage."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from stapes.audio.chunking import AudioChunk
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import EngineOutput, GenerateRequest
from stapes.models.interfaces import DecoderSpec, PromptContext, SpeechPrompts, positions_taken
from stapes.models.prompt import Audio
from stapes.speech import quality
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.unwrap import Unwrapper

# The models' features depend on level. Audio whose peak is outside the range is scaled to the usual one.
_LEVEL_RANGE, _USUAL_PEAK = (0.02, 4.0), 0.5
_QUIETEST_PEAK = 1e-6


@dataclass(frozen=True, kw_only=True)
class RecognizeRequest:
    """One way of decoding an excerpt."""

    fold: bool
    temperature: float
    hints: PromptContext
    draw_key: tuple[int, ...]
    draft: tuple[int, ...] = ()
    token_limit: int | None = None
    any_language: bool = False  # whether to let the model choose, even if the language is known


@dataclass
class Tally:
    """Over all recordings."""

    audio_seconds: float = 0
    fallbacks: int = 0


@dataclass(kw_only=True)
class Job:
    tally: Tally
    engine: AsyncEngine
    turns: asyncio.Semaphore  # for holding a window's samples in memory
    spec: DecoderSpec
    prompts: SpeechPrompts
    options: TranscriptionOptions
    group: int
    # None for a lone window without context, which finds its language as it decodes, and for a model that
    # does not report one.
    language: str | None
    language_probability: float = 1.0

    def folds(self, excerpt: AudioChunk) -> bool:
        folded, full = (self.spec.audio_rows(excerpt.num_samples, fold) for fold in (True, False))
        return self.engine.info.fold and folded < full

    def at_callers_limit(self, passage: Hypothesis) -> bool:
        return passage.finish == "length" and passage.tokens_written == self.options.max_completion_tokens

    def settle_language(self, passage: Hypothesis) -> None:
        if self.language is None:
            self.language, self.language_probability = passage.language, passage.language_probability

    async def detect_language(self, excerpt: AudioChunk) -> None:
        async with self.turns:
            audio = _audio(excerpt, self.engine.info.fold)
            prompt = self.prompts.build(audio, "transcribe", self.options.languages, PromptContext())
            request = GenerateRequest(prompt, max_tokens=1, group=self.group)
            async with aclosing(self.engine.generate(request)) as reports:
                self.language, self.language_probability = self._chosen_language(await anext(reports))

    def _chosen_language(self, progress: EngineOutput) -> tuple[str | None, float]:
        return self.prompts.language_of(progress.choices[0]), math.exp(progress.choice_logprobs[0])

    async def decode(
        self,
        excerpt: AudioChunk,
        attempt: RecognizeRequest,
        delivered: Hypothesis | None,
        on_tokens: Callable[[Hypothesis], None] | None,
    ) -> Hypothesis:
        """Go on from the `delivered` tokens, calling `on_tokens` while the passage grows."""
        async with self.turns:
            options, prompts = self.options, self.prompts
            language = delivered.language if delivered else self.language
            languages = [language] if language else options.languages
            if attempt.any_language:
                languages = []
            prompt = prompts.build(_audio(excerpt, attempt.fold), options.task, languages, attempt.hints)
            passage = Hypothesis(
                excerpt=excerpt,
                language=language,
                temperature=attempt.temperature,
                prompt_tokens=positions_taken(prompt, self.spec),
                had_context=attempt.hints.has_text,
            )
            if delivered:
                passage.language_probability = delivered.language_probability
                self._extend(passage, delivered.tokens, delivered.logprobs)
            unwrapper = Unwrapper(prompts, passage, delivered) if prompts.wrapper else None
            most = min(
                attempt.token_limit or options.max_completion_tokens or prompts.max_output_tokens,
                prompts.max_output_tokens,
            )
            request = GenerateRequest(
                prompt,
                max_tokens=most,
                sampling=replace(options.sampling, temperature=attempt.temperature),
                stop_tokens=prompts.stop_tokens,
                suppressed=prompts.suppressed,
                suppressed_first=prompts.suppressed_first,
                forced=(*passage.opening_tokens, *passage.tokens),
                draft=attempt.draft,
                beams=1 if attempt.temperature else options.beam_size,
                length_penalty=options.length_penalty,
                max_repeat_tokens=quality.longest_repeat(excerpt),
                timed=True,
                seed_key=attempt.draw_key,
                group=self.group,
                tokens_per_report=1 if on_tokens else most,
            )
            async with aclosing(self.engine.generate(request)) as reports:
                async for progress in reports:
                    if progress.choices:
                        passage.language, passage.language_probability = self._chosen_language(progress)
                    if progress.probe_prob is not None:
                        passage.no_speech = progress.probe_prob
                    self._extend(passage, progress.tokens, progress.logprobs)
                    passage.finish = progress.finish_reason
                    if spans := progress.spans:
                        passage.times = [*(start for start, _ in spans), spans[-1][1]]
                    is_unwrapped = unwrapper is None or unwrapper.update()
                    if on_tokens and is_unwrapped and not progress.finish_reason:
                        on_tokens(passage)
        return passage

    def _extend(self, passage: Hypothesis, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        passage.tokens += tokens
        for token in tokens:
            passage.token_bytes.append(self.prompts.token_bytes(token))
            self.prompts.tidy(passage.token_bytes)
        passage.logprobs += logprobs


def _audio(excerpt: AudioChunk, fold: bool) -> Audio:
    samples = excerpt.samples()
    peak = float(np.abs(samples).max())
    if peak > _QUIETEST_PEAK and not _LEVEL_RANGE[0] <= peak <= _LEVEL_RANGE[1]:
        samples *= _USUAL_PEAK / peak
    return Audio(samples.tobytes(), fold)
