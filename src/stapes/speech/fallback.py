"""Decoding an excerpt again, in other ways, for as long as its text is doubtful."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stapes.audio.chunking import AudioChunk, Span
from stapes.models.interfaces import PromptContext
from stapes.speech import quality
from stapes.speech.delivery import Delivery
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job, RecognizeRequest

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Above this, draws can break a loop but cannot give likelier text. They go without the context, which is
# often what caused the loop.
_MILD_TEMPERATURE = 0.5
_MOST_RETRIES = 10


class Fallback:
    """Makes all of one window's requests. Tokens go to `live` as they come, if it is given."""

    def __init__(self, job: Job, window: int, hints: PromptContext, live: Delivery | None) -> None:
        self._job = job
        self._window = window
        self._hints = hints
        self._no_text = PromptContext(itn=hints.itn)
        self._live = live
        self._requests = itertools.count()
        self._retries = itertools.repeat(True, _MOST_RETRIES)

    async def speech_in(self, excerpt: AudioChunk) -> Hypothesis | None:
        """The best passage, or None if the excerpt is only noise."""
        if quality.has_clear_speech(excerpt):
            return await self.best_passage(excerpt)
        if not excerpt.samples().any():
            return None
        first = await self._job.decode(excerpt, self._first_attempt(excerpt, self._hints), None, None)
        if self._job.prompts.writes_after_no_speech and quality.says_no_speech(first):
            return await self._text_after_no_speech(first)
        if quality.is_noise(first, filtered=bool(self._job.options.speech_filter)):
            return None
        return await self._improve(first)

    async def _text_after_no_speech(self, first: Hypothesis) -> Hypothesis | None:
        """What the model writes after it has said that there is no speech, which is usually nothing."""
        # A language in the prompt makes it write, so such a model is asked again without one.
        if first.words and (self._job.language or self._job.options.languages):
            attempt = replace(self._first_attempt(first.excerpt, self._hints), any_language=True)
            if not (await self._job.decode(first.excerpt, attempt, None, None)).words:
                return None
        return first if first.words and not quality.is_doubtful(first) else None

    async def best_passage(self, excerpt: AudioChunk) -> Hypothesis:
        return await self._improve(await self._decode(excerpt, self._first_attempt(excerpt, self._hints)))

    async def second_look(self, original: Hypothesis, span: Span) -> Hypothesis | None:
        """Text for audio that the model passed over, if it is convincing."""
        excerpt = original.excerpt.part(*span)
        self._job.settle_language(original)
        # A context that does not fit the speech is a common reason for passing over it.
        for hints in [self._hints, self._no_text][: 1 + self._hints.has_text]:
            self._job.tally.fallbacks += 1
            found = await self._job.decode(excerpt, self._first_attempt(excerpt, hints), None, None)
            recites_context = hints.has_text and quality.is_rushed(found)
            if quality.earns_its_place(found, original) and not recites_context:
                return found
        return None

    async def _improve(self, first: Hypothesis) -> Hypothesis:
        """The first passage that raises no doubt, or else the least doubtful."""
        ran_on = first.finish == "length" and not self._job.at_callers_limit(first)
        if not (quality.is_doubtful(first) or (ran_on and self._job.folds(first.excerpt))):
            return first
        tried = [first]
        for attempt in self._later_attempts(tried):
            self._job.tally.fallbacks += 1
            tried.append(await self._decode(first.excerpt, attempt))
            if not quality.is_doubtful(tried[-1]):
                return tried[-1]
        # One from before the last streamed token may not begin with what has been streamed.
        streamed = self._live.streamed.tokens if self._live and self._live.streamed else []
        fitting = (passage for passage in tried if passage.tokens[: len(streamed)] == streamed)
        return max(fitting, key=lambda passage: (not quality.loops(passage), passage.avg_logprob))

    def _later_attempts(self, tried: list[Hypothesis]) -> Iterator[RecognizeRequest]:
        """At full size, then warmer and warmer."""
        asked, folds = self._job.options.sampling.temperature, self._job.folds(tried[0].excerpt)
        ladder = [(False, asked)] * folds
        if self._job.options.fallback:
            ladder += [(folds, temperature) for temperature in _TEMPERATURES if temperature > asked]
        for fold, temperature in ladder:
            drastic = temperature > max(_MILD_TEMPERATURE, asked)
            if (drastic and not all(map(quality.loops, tried))) or not next(self._retries, False):
                return
            yield self._attempt(fold, temperature, self._no_text if drastic else self._hints)

    def _first_attempt(self, excerpt: AudioChunk, hints: PromptContext) -> RecognizeRequest:
        return self._attempt(self._job.folds(excerpt), self._job.options.sampling.temperature, hints)

    def _attempt(self, fold: bool, temperature: float, hints: PromptContext) -> RecognizeRequest:
        draw_key = (self._window, next(self._requests))
        return RecognizeRequest(fold=fold, temperature=temperature, hints=hints, draw_key=draw_key)

    async def _decode(self, excerpt: AudioChunk, attempt: RecognizeRequest) -> Hypothesis:
        if self._live is None:
            return await self._job.decode(excerpt, attempt, None, None)
        return await self._job.decode(excerpt, attempt, self._live.streamed, self._live.stream)
