"""Decoding one window: onward for as long as speech remains, and again wherever the model left some out."""

import asyncio
import itertools

from stapes.audio.chunking import AudioChunk, Span, best_pause
from stapes.audio.recording import SAMPLE_RATE
from stapes.models.interfaces import PromptContext
from stapes.speech import quality
from stapes.speech.coverage import Gap, find_gaps, position_after
from stapes.speech.delivery import Delivery
from stapes.speech.fallback import Fallback
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job

# Going on after the token limit is not counted, since that always gains ground.
_MOST_RESUMPTIONS = 6
_SHORTEST_PART, _SHORTEST_SPEECH = SAMPLE_RATE // 2, SAMPLE_RATE // 10
_SHORTEST_TO_HALVE = 4 * SAMPLE_RATE
_MISSING = "there is more speech than text, so words may be missing"


class Window:
    """Starts decoding when it is made. A `live` one delivers its tokens as they come, after any `begun`."""

    def __init__(
        self,
        job: Job,
        index: int,
        excerpt: AudioChunk,
        hints: PromptContext,
        *,
        live: bool,
        begun: Hypothesis | None = None,
    ) -> None:
        self._job = job
        self.excerpt = excerpt
        self.delivery = Delivery(job, has_context=hints.has_text)
        self.delivery.streamed = begun
        self._fallback = Fallback(job, index, hints, self.delivery if live else None)
        self._resumptions = itertools.repeat(True, _MOST_RESUMPTIONS)
        self.cut_off = False
        self.skipped: list[Span] = []
        self.task = asyncio.create_task(self._decode(excerpt))
        self.task.add_done_callback(lambda _: self.delivery.close())

    async def _decode(self, excerpt: AudioChunk) -> None:
        hear = self._fallback.best_passage if self.delivery.streamed else self._fallback.speech_in
        if passage := await hear(excerpt):
            await self._keep(passage)
        else:
            self.skipped += excerpt.spans

    async def _keep(self, passage: Hypothesis) -> None:
        """Deliver the passage as far as it holds, and decode the audio that it leaves."""
        if quality.loops(passage):
            await self._end_loop(passage)
        elif passage.finish != "length":
            await self._fill_gaps(passage)
        elif self._job.at_callers_limit(passage):
            self._cut_off(passage, f"max_completion_tokens ({passage.tokens_written})")
        # The last word may be unfinished.
        elif not await self._go_on(passage, self._at_least_streamed(passage, len(passage.words) - 1)):
            self._cut_off(passage, f"the model's limit ({passage.tokens_written} tokens)")

    async def _end_loop(self, passage: Hypothesis) -> None:
        self.delivery.doubt(passage, "the model repeated itself, so words may be invented or missing")
        words = self._at_least_streamed(passage, quality.words_before_loop(passage))
        if not (next(self._resumptions, False) and await self._go_on(passage, words)):
            end = passage.excerpt.num_samples
            self.delivery.warn(
                passage, "not transcribed, because of that loop", (position_after(passage, words), end)
            )
            self.delivery.give(self._head(passage, words, end))

    def _at_least_streamed(self, passage: Hypothesis, words: int) -> int:
        return max(words, self.delivery.streamed_words(passage))

    def _cut_off(self, passage: Hypothesis, limit: str) -> None:
        self.cut_off = True
        self.delivery.warn(passage, f"the text was cut off at {limit}")
        self.delivery.give(passage)

    async def _go_on(self, passage: Hypothesis, words: int) -> bool:
        """Deliver the first `words` and decode the audio after them, or else start afresh on each half.

        False if neither would gain ground.
        """
        excerpt, end = passage.excerpt, passage.excerpt.num_samples
        cut = position_after(passage, words)
        if self.delivery.streamed and passage.times:  # There is no starting afresh.
            cut = min(max(cut, _SHORTEST_PART), end)
        if cut >= _SHORTEST_PART:
            self.delivery.give(self._head(passage, words, cut))
            rest = [(cut, end)] * _has_speech(passage, (cut, end))
            if not rest and cut < end:
                await self._pass_quiet_end(excerpt.part(cut, end))
        elif self.delivery.streamed or not (rest := _halves(passage, 0, end)):
            return False
        for span in rest:
            await self._keep(await self._fallback.best_passage(excerpt.part(*span)))
        return True

    async def _pass_quiet_end(self, end: AudioChunk) -> None:
        if self._job.options.speech_filter or end.num_samples < _SHORTEST_PART:
            self.skipped += end.spans
        else:
            await self._decode(end)

    def _head(self, passage: Hypothesis, words: int, samples: int) -> Hypothesis:
        return passage.part((0, max(passage.tokens_in(words), self.delivery.streamed_tokens)), (0, samples))

    async def _fill_gaps(self, passage: Hypothesis) -> None:
        """Deliver the passage, with the text of any speech that it passed over put in its place."""
        end = passage.excerpt.num_samples
        in_order = self._job.options.task == "transcribe"
        token = position = 0
        for gap in find_gaps(passage, self.delivery.streamed_words(passage), in_order=in_order):
            first = passage.tokens_in(gap.words_before)
            found = await self._look_again(passage, gap) if first >= self.delivery.streamed_tokens else []
            if not found:
                self.delivery.warn(passage, _MISSING, (gap.start, gap.stop))
                continue
            self.delivery.give(passage.part((token, first), (position, max(gap.start, position + 1))))
            for span, replacement in found:
                if replacement:
                    await self._keep(replacement)
                elif _has_speech(passage, span):
                    self.delivery.warn(passage, _MISSING, span)
                else:
                    self.skipped += passage.excerpt.part(*span).spans
            if gap.next_word == len(passage.words):
                return
            token, position = passage.tokens_in(gap.next_word), min(gap.stop, end - 1)
        self.delivery.give(passage.part((token, len(passage.tokens)), (position, end)))

    async def _look_again(self, passage: Hypothesis, gap: Gap) -> list[tuple[Span, Hypothesis | None]]:
        """Convincing text for the gap or for parts of it, if that is no less than what it would replace."""
        if not (self._job.options.fallback and next(self._resumptions, False)):
            return []
        # Nearly all of the audio would only give the same again.
        is_whole = gap.stop - gap.start > 0.9 * passage.excerpt.num_samples
        spans = _halves(passage, gap.start, gap.stop) if is_whole else [(gap.start, gap.stop)]
        found = [(span, await self._fallback.second_look(passage, span)) for span in spans]
        words = sum(len(replacement.words) for _, replacement in found if replacement)
        return found if words >= max(gap.next_word - gap.words_before, 1) else []


def _has_speech(passage: Hypothesis, span: Span) -> bool:
    return passage.speech_seconds(*span) * SAMPLE_RATE > _SHORTEST_SPEECH


def _halves(passage: Hypothesis, start: int, stop: int) -> list[Span]:
    if stop - start < _SHORTEST_TO_HALVE:
        return []
    third = (stop - start) // 3
    cut = best_pause(passage.excerpt, start + third, stop - third)
    return [(start, cut), (cut, stop)]
