"""Decoding one window: with retries, onward while speech remains, and again where the model left some out.

`quality`, `coverage` and `fallback` make the judgements. This module makes the requests that they call for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stapes.audio.chunking import AudioChunk, Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.models.interfaces import PromptContext
from stapes.speech import coverage, fallback, quality
from stapes.speech.coverage import CUTS, Gap
from stapes.speech.fallback import FALLBACK
from stapes.speech.language_changes import LANGUAGES, LanguageTracker, language_spans, likeliest
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import (
    UNKNOWN_LANGUAGE,
    Group,
    Hypothesis,
    Language,
    Recognizer,
    RecognizeRequest,
)
from stapes.speech.segments import TextPiece, finished_piece, unfinished_piece
from stapes.speech.writing import recognize_as_asked

_MISSING_WORDS = "there is more speech than text, so words may be missing"

Emit = Callable[[TextPiece], None]


@dataclass(frozen=True, kw_only=True)
class WindowTask:
    index: int  # unique within its channel; random draws depend on it
    chunk: AudioChunk
    options: TranscriptionOptions
    context: PromptContext
    language: Language  # if it is unknown, the window finds it as it decodes
    group: Group
    # Set if the language may change. The window then has the turn `index`, and `language` is only a guess.
    tracker: LanguageTracker | None = None
    # The context without earlier text, which would draw the model back after a change of language.
    context_after_change: PromptContext | None = None
    # Whether tokens become final as soon as they can be trusted. Retries must then go on from them.
    streaming: bool = False
    # Text at the start of the chunk that is final already, and is left out of the result. Needs `streaming`.
    prefix: Hypothesis | None = None


@dataclass(frozen=True, kw_only=True)
class WindowResult:
    """All that a window adds to a transcript. It is immutable, and does not refer to the recording."""

    pieces: tuple[TextPiece, ...]  # one for each hypothesis that was kept, in order
    language: Language  # at its end
    skipped: tuple[Span, ...]  # samples of the recording that were judged to hold no speech
    warnings: tuple[str, ...]
    doubtful: bool  # its text should not become the context of later windows
    cut_off: bool  # a token limit ended its text early
    num_fallbacks: int


async def decode_window(recognizer: Recognizer, task: WindowTask, emit: Emit | None = None) -> WindowResult:
    """Transcribe one window.

    `emit` is given each piece of the result as soon as it is final. If the task is streaming, it is also
    given the trusted beginning of a piece, each time that this grows.
    """
    return await _WindowDecoder(recognizer, task, emit).run()


class _WindowDecoder:
    """The local state of one call of `decode_window`."""

    def __init__(self, recognizer: Recognizer, task: WindowTask, emit: Emit | None) -> None:
        self._recognizer = recognizer
        self._task = task
        self._options = task.options
        self._emit = emit
        self._context = task.context
        self._no_text = task.context.without_text()
        self._language = task.language
        self._streamed = task.prefix  # the part of the current hypothesis that is final already
        self._last_committed: Hypothesis | None = None
        self._num_requests = 0
        self._num_fallbacks = 0
        self._retries_left = FALLBACK.max_retries
        self._resumptions_left = FALLBACK.max_resumptions
        self._pieces: list[TextPiece] = []
        self._skipped: list[Span] = []
        self._warnings: list[tuple[int, str]] = []  # each with the sample at which it begins
        self._may_be_mixed = False  # whether a stretch seemed to be in another language
        self._doubtful = False
        self._cut_off = False

    async def run(self) -> WindowResult:
        if self._task.prefix:
            await self._keep(await self._decode_with_fallback(self._task.chunk))
        elif self._task.tracker is None:
            await self._decode_unless_noise(self._task.chunk)
        elif quality.has_clear_speech(self._task.chunk):
            await self._decode_each_language(self._task.tracker)
        else:
            await self._decode_in_current_language(self._task.tracker)
        return WindowResult(
            pieces=tuple(self._pieces),
            language=self._language,
            skipped=tuple(self._skipped),
            warnings=tuple(text for _, text in sorted(self._warnings, key=lambda warning: warning[0])),
            doubtful=self._doubtful,
            cut_off=self._cut_off,
            num_fallbacks=self._num_fallbacks,
        )

    # Finding the language of each part.

    async def _decode_each_language(self, tracker: LanguageTracker) -> None:
        task = self._task
        spans = language_spans(task.chunk)
        # The first stretch of a recording has nothing to differ from, and streamed text cannot be taken back.
        may_change = (len(spans) > 1 or task.index > 0) and not task.streaming
        request = replace(self._request(task.chunk), language_spans=spans if may_change else ())
        first = await self._recognize(request)
        if not (task.index or task.language.code):
            first = await self._try_second_language(first)
        async with tracker.turn(task.index):
            parts = await tracker.split(first, spans)
        self._may_be_mixed = any(
            likeliest(scores).code != tracker.current.code for scores in first.span_languages
        )
        for chunk, language in parts:
            self._language = language
            if language.code != first.language.code:
                self._context = task.context_after_change or task.context
            elif len(parts) == 1:
                await self._keep(await self._retry_if_doubtful(first))
                return
            await self._decode_part(chunk)

    async def _decode_part(self, chunk: AudioChunk) -> None:
        if not quality.has_clear_speech(chunk):
            await self._decode_unless_noise(chunk)
            return
        first = await self._try_second_language(await self._recognize(self._request(chunk)))
        self._language = first.language
        await self._keep(await self._retry_if_doubtful(first))

    async def _try_second_language(self, first: Hypothesis) -> Hypothesis:
        """Doubtful text in a language that was a guess often means the wrong language, as with an accent."""
        is_guess = first.language.probability < LANGUAGES.sure_probability
        if self._streamed or not (is_guess and quality.is_doubtful(first)):
            return first
        scores = await self._recognizer.detect_language(
            first.chunk, self._options.languages, self._task.group
        )
        second = likeliest({code: score for code, score in scores.items() if code != first.language.code})
        if second.probability < LANGUAGES.second_probability:
            return first
        self._num_fallbacks += 1
        request = replace(self._request(first.chunk), language=second)
        other = await recognize_as_asked(self._recognizer, request)
        return first if quality.is_doubtful(other) else replace(other, span_languages=first.span_languages)

    async def _decode_in_current_language(self, tracker: LanguageTracker) -> None:
        """Decode audio that may be noise, which is no evidence for a change."""
        async with tracker.turn(self._task.index):
            self._language = tracker.current
            if self._language.code is None:
                await self._decode_unless_noise(self._task.chunk)
                tracker.settle(self._language)
                return
        await self._decode_unless_noise(self._task.chunk)

    # Getting the best hypothesis for a chunk.

    async def _decode_unless_noise(self, chunk: AudioChunk) -> None:
        if quality.has_clear_speech(chunk):
            hypothesis: Hypothesis | None = await self._decode_with_fallback(chunk)
        else:
            hypothesis = await self._decode_unclear_audio(chunk)
        if hypothesis is None:
            self._skipped += chunk.spans
        else:
            await self._keep(hypothesis)

    async def _decode_with_fallback(self, chunk: AudioChunk) -> Hypothesis:
        return await self._retry_if_doubtful(await self._recognize(self._request(chunk)))

    async def _decode_unclear_audio(self, chunk: AudioChunk) -> Hypothesis | None:
        """Decode audio that may be noise, and return None if it is. The first attempt is never streamed."""
        if not chunk.samples().any():
            return None
        first = await recognize_as_asked(self._recognizer, self._request(chunk))
        if self._recognizer.capabilities.writes_after_no_speech and quality.says_no_speech(first):
            return first if await self._is_speech_after_all(first) else None
        if quality.is_noise(first, vad_filter=self._options.speech_filter is not None):
            return None
        return await self._retry_if_doubtful(first)

    async def _is_speech_after_all(self, first: Hypothesis) -> bool:
        """Judge the text that a model wrote after it had said that there is no speech."""
        if not first.words:
            return False
        # A language in the prompt makes it write, so it is asked again without one.
        if self._language.code or self._options.languages:
            options = replace(self._options, languages=())
            request = replace(self._request(first.chunk), options=options, language=UNKNOWN_LANGUAGE)
            if not (await self._recognizer.recognize(request)).words:
                return False
        return not quality.is_doubtful(first)

    async def _retry_if_doubtful(self, first: Hypothesis) -> Hypothesis:
        """Climb the retry ladder. Return the first text that raises no doubt, or else the least doubtful."""
        folded = self._recognizer.can_fold(first.chunk)
        if not fallback.needs_retry(first, self._options, folded=folded):
            return first
        attempts = [first]
        can_sample = self._recognizer.capabilities.sampling
        for retry in fallback.retry_ladder(self._options, folded=folded, can_sample=can_sample):
            if not (self._retries_left and fallback.is_worth_trying(retry, attempts)):
                break
            self._retries_left -= 1
            self._num_fallbacks += 1
            request = self._request(first.chunk, with_context=not retry.only_for_loops)
            # The retries at higher temperatures share one encoding. The one at full size has its own.
            retry_key = self._task.index if retry.fold == folded else None
            request = replace(request, fold=retry.fold, temperature=retry.temperature, retry_key=retry_key)
            attempt = await self._recognize(request)
            if not quality.is_doubtful(attempt):
                return attempt
            attempts.append(attempt)
        return fallback.least_doubtful(attempts, self._streamed.token_ids if self._streamed else ())

    def _request(self, chunk: AudioChunk, *, with_context: bool = True) -> RecognizeRequest:
        """Make a first attempt's request, with a seed key that no other request of this window has."""
        task, fold = self._task, self._recognizer.can_fold(chunk)
        seed_key = (task.index, self._num_requests)
        self._num_requests += 1
        return RecognizeRequest(
            chunk=chunk,
            options=self._options,
            context=self._context if with_context else self._no_text,
            language=self._language,
            temperature=self._options.sampling.temperature,
            fold=fold,
            max_tokens=self._options.max_completion_tokens,
            seed_key=seed_key,
            group=task.group,
            # A folded chunk is cheap to encode, and its first retry is at full size anyway.
            retry_key=task.index if self._options.fallback and not fold else None,
        )

    async def _recognize(self, request: RecognizeRequest) -> Hypothesis:
        if not self._task.streaming:
            return await recognize_as_asked(self._recognizer, request)
        return await recognize_as_asked(self._recognizer, request.continuing(self._streamed), self._stream)

    # Keeping what holds of a hypothesis, and decoding the audio that it leaves.

    async def _keep(self, hypothesis: Hypothesis) -> None:
        """Commit as much of the hypothesis as holds, and decode the audio that this leaves."""
        if quality.loops(hypothesis):
            await self._resume_after_loop(hypothesis)
        elif hypothesis.finish_reason != "length":
            await self._fill_gaps(hypothesis)
        elif fallback.reached_callers_limit(hypothesis, self._options):
            self._commit_cut_off(hypothesis, f"max_completion_tokens ({hypothesis.num_generated})")
        else:
            whole_words = len(hypothesis.words) - 1  # The last may be unfinished.
            if not await self._resume(hypothesis, max(whole_words, self._streamed_words(hypothesis))):
                self._commit_cut_off(hypothesis, f"the model's limit ({hypothesis.num_generated} tokens)")

    async def _resume_after_loop(self, hypothesis: Hypothesis) -> None:
        """Keep the loop's first round and go on after it, or else warn that the rest is missing."""
        self._warn_of_doubt(hypothesis, "the model repeated itself, so words may be invented or missing")
        num_words = max(quality.words_before_loop(hypothesis), self._streamed_words(hypothesis))
        if self._take_resumption() and await self._resume(hypothesis, num_words):
            return
        start, end = coverage.position_after(hypothesis, num_words), hypothesis.chunk.num_samples
        self._warn(hypothesis, "not transcribed, because of that loop", (start, end))
        self._commit(self._beginning(hypothesis, num_words, end))

    async def _resume(self, hypothesis: Hypothesis, num_words: int) -> bool:
        """Commit the first words and decode the audio after them, or else start afresh on each half.

        Returns False, having done nothing, if neither would gain ground.
        """
        chunk, end = hypothesis.chunk, hypothesis.chunk.num_samples
        cut = coverage.position_after(hypothesis, num_words)
        if self._streamed and hypothesis.timed:  # Streamed text rules out a fresh start.
            cut = min(max(cut, CUTS.min_part), end)
        if cut < CUTS.min_part:
            halves = [] if self._streamed else coverage.halves(chunk, 0, end)
            for half in halves:
                await self._keep(await self._decode_with_fallback(chunk.part(*half)))
            return bool(halves)

        self._commit(self._beginning(hypothesis, num_words, cut))
        rest = chunk.part(cut, end)
        if coverage.has_speech(chunk, cut, end):
            await self._keep(await self._decode_with_fallback(rest))
        elif self._options.speech_filter or rest.num_samples < CUTS.min_part:
            self._skipped += rest.spans
        else:
            await self._decode_unless_noise(rest)
        return True

    def _beginning(self, hypothesis: Hypothesis, num_words: int, num_samples: int) -> Hypothesis:
        """Return the first words, and any more that were streamed, as the text of the first samples."""
        num_tokens = max(hypothesis.tokens_in_words(num_words), self._streamed_tokens)
        return hypothesis.part(0, num_tokens, (0, num_samples))

    async def _fill_gaps(self, hypothesis: Hypothesis) -> None:
        """Commit the hypothesis, with the text of any speech that it passed over put in its place."""
        end = hypothesis.chunk.num_samples
        in_order = self._options.task == "transcribe"
        token = position = 0  # the first of each that is not committed yet
        for gap in coverage.find_gaps(hypothesis, self._streamed_words(hypothesis), in_order=in_order):
            is_open = hypothesis.tokens_in_words(gap.words_before) >= self._streamed_tokens
            fills = await self._decode_gap(hypothesis, gap) if is_open else []
            if not fills:
                self._warn(hypothesis, _MISSING_WORDS, (gap.start, gap.stop))
                continue
            gap = coverage.keeping_strays(hypothesis, gap, next(fill.words for _, fill in fills if fill))
            gap_token = hypothesis.tokens_in_words(gap.words_before)
            self._commit(hypothesis.part(token, gap_token, (position, max(gap.start, position + 1))))
            for span, fill in fills:
                if fill:
                    await self._keep(fill)
                elif coverage.has_speech(hypothesis.chunk, *span):
                    self._warn(hypothesis, _MISSING_WORDS, span)
                else:
                    self._skipped += hypothesis.chunk.part(*span).spans
            if gap.next_word == len(hypothesis.words):
                return
            token, position = hypothesis.tokens_in_words(gap.next_word), min(gap.stop, end - 1)
        self._commit(hypothesis.part(token, None, (position, end)))

    async def _decode_gap(self, original: Hypothesis, gap: Gap) -> list[tuple[Span, Hypothesis | None]]:
        """Return convincing text for the gap's parts, unless it has fewer words than it would replace."""
        if not (self._options.fallback and self._take_resumption()):
            return []
        spans = coverage.spans_to_retry(original.chunk, gap)
        fills = [(span, await self._decode_gap_part(original, span)) for span in spans]
        num_words = sum(len(fill.words) for _, fill in fills if fill)
        return fills if num_words >= max(gap.next_word - gap.words_before, 1) else []

    async def _decode_gap_part(self, original: Hypothesis, span: Span) -> Hypothesis | None:
        chunk = original.chunk.part(*span)
        self._settle_language(original)
        # A context that does not fit the speech is a common reason for passing over it.
        for with_context in (True, False) if self._context.has_text else (True,):
            self._num_fallbacks += 1
            # Speech that was passed over is hard to hear, and may be what the detector took for a pause.
            request = replace(self._request(chunk, with_context=with_context), fold_pauses=False)
            retry = await recognize_as_asked(self._recognizer, request)
            if request.fold and quality.loops(retry):
                self._num_fallbacks += 1
                retry = await recognize_as_asked(self._recognizer, replace(request, fold=False))
            if quality.should_accept_gap_text(retry, original, translated=self._options.task == "translate"):
                return retry
        if self._may_be_mixed and quality.is_sentence(chunk):
            return await self._decode_in_own_language(chunk)
        return None

    async def _decode_in_own_language(self, chunk: AudioChunk) -> Hypothesis | None:
        """That the model passed over a sentence, and fails on it alone, is evidence of another language."""
        self._num_fallbacks += 1
        request = replace(self._request(chunk, with_context=False), language=UNKNOWN_LANGUAGE)
        own = await recognize_as_asked(self._recognizer, request)
        is_sure = own.language.probability >= LANGUAGES.sure_probability
        if (
            is_sure
            and own.language.code != self._language.code
            and own.words
            and not quality.is_doubtful(own)
        ):
            return own
        return None

    def _take_resumption(self) -> bool:
        """Use up one of the window's resumptions. Return False if none is left."""
        if not self._resumptions_left:
            return False
        self._resumptions_left -= 1
        return True

    # Making text final.

    @property
    def _streamed_tokens(self) -> int:
        return len(self._streamed.tokens) if self._streamed else 0

    def _streamed_words(self, hypothesis: Hypothesis) -> int:
        return hypothesis.words_in_tokens(self._streamed_tokens)

    def _stream(self, partial: Hypothesis) -> None:
        """Make the trusted beginning of an unfinished hypothesis final, if it has grown."""
        num_trusted = quality.num_trusted_tokens(partial)
        if num_trusted > self._streamed_tokens:
            self._streamed = partial.part(0, num_trusted)
            if self._emit:
                self._emit(unfinished_piece(self._streamed))

    def _commit(self, hypothesis: Hypothesis) -> None:
        """Add the whole hypothesis to the result, with a warning for any doubt that remains."""
        previous = self._last_committed
        if previous and not self._streamed and coverage.splits_a_word(previous, hypothesis):
            hypothesis = hypothesis.part(hypothesis.tokens_in_words(1))
        if reason := quality.warning_for(hypothesis):
            self._warn_of_doubt(hypothesis, reason)
        if self._context.preceding and not hypothesis.had_context:
            self._warn(hypothesis, "decoded without the prompt and earlier text, as it failed with them")
        self._settle_language(hypothesis)
        self._last_committed, self._streamed = hypothesis, None

        prefix = self._task.prefix
        first_token = len(prefix.tokens) if prefix and previous is None else 0
        self._pieces.append(finished_piece(hypothesis, first_token))
        if self._emit:
            self._emit(self._pieces[-1])

    def _commit_cut_off(self, hypothesis: Hypothesis, limit: str) -> None:
        self._cut_off = True
        self._warn(hypothesis, f"the text was cut off at {limit}")
        self._commit(hypothesis)

    def _settle_language(self, hypothesis: Hypothesis) -> None:
        if self._language.code is None:
            self._language = hypothesis.language

    def _warn_of_doubt(self, hypothesis: Hypothesis, message: str) -> None:
        """Warn, and keep the window's text out of later prompts."""
        self._doubtful = True
        self._warn(hypothesis, message)

    def _warn(self, hypothesis: Hypothesis, message: str, positions: Span | None = None) -> None:
        chunk = hypothesis.chunk
        start, stop = chunk.on_timeline(np.array(positions or (0, chunk.num_samples))).tolist()
        self._warnings.append(
            (start, f"{start / SAMPLE_RATE:.1f} s to {stop / SAMPLE_RATE:.1f} s: {message}")
        )
