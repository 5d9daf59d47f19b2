"""One utterance, decoded again and again as it grows. Words are committed once they have stopped changing.

Each pass has the committed words that its audio holds as its prefix, and the rest of the last pass as its
draft. When the passes go wrong, that stretch is decoded as a window of a file, with all of its remedies.
Positions here count samples from the start of the session.
"""

from dataclasses import dataclass, replace

from stapes.audio.chunking import AudioChunk, Span, best_pause
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.speech import quality
from stapes.speech.coverage import position_after
from stapes.speech.language_changes import LanguageTracker, language_spans
from stapes.speech.live import stability
from stapes.speech.live.committed_text import CommittedText
from stapes.speech.live.events import Update
from stapes.speech.live.stability import COMMITS
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import Group, Hypothesis, Language, RecognizeRequest
from stapes.speech.segments import TextPiece, finished_piece, join_sentences
from stapes.speech.terms.replacements import Corrections, StreamCorrector
from stapes.speech.transcript import Segment, Skipped, Transcript, languages_of, to_seconds
from stapes.speech.transcription.transcriber import Transcriber
from stapes.speech.window import WindowTask
from stapes.speech.writing import recognize_as_asked


@dataclass(frozen=True)
class PassPolicy:
    """Bounds on the passes over an utterance."""

    # Audio with no committed words is decoded as a window after this long, so that text cannot stall.
    overdue_samples: int = 8 * SAMPLE_RATE
    # The same, once it is plain that the passes have gone wrong. Until then, more audio may put them right.
    gone_wrong_samples: int = 3 * SAMPLE_RATE
    # A stretch that cannot go on ends at the best pause within this much of its end.
    pause_search_samples: int = 2 * SAMPLE_RATE
    # A pass may write more tokens than its audio can hold, even in a script that takes three to a letter.
    base_tokens: int = 32
    tokens_per_second: int = 40


PASSES = PassPolicy()


class Utterance:
    """Speech between two endpoints. The session calls `advance` as audio arrives, then `finish`."""

    def __init__(
        self,
        transcriber: Transcriber,
        audio: Recording,
        committed_text: CommittedText,
        *,
        options: TranscriptionOptions,
        language: Language,
        group: Group,
        start: int,
        corrections: Corrections,
    ) -> None:
        self._transcriber = transcriber
        self._audio = audio
        self._committed_text = committed_text
        self._options = options
        self._group = group
        self.corrections, self._corrector = corrections, StreamCorrector(corrections)
        self.language = language  # if it is not known, the first commit sets it
        self.began = start
        self.start = start  # of the audio that a pass hears
        self.decoded_to = start  # the end of the last pass
        self._committed_to = start  # the committed words end about here
        self._prefix: Hypothesis | None = None  # the committed words from `start` on
        self._tail: Hypothesis | None = None  # what followed them in the last pass
        # For the transcript.
        self._text = ""
        self._segments: list[Segment] = []
        self._skipped: list[Skipped] = []
        self._warnings: list[str] = []
        self._prompt_tokens = 0
        self._timed = True

    async def advance(self, stop: int) -> Update:
        """Decode the audio up to `stop`, and commit the words that are stable."""
        if stop <= self.decoded_to:  # It is as long as a pass can be, and the last one trimmed nothing.
            return await self._commit_all(self._late_pause())
        self.decoded_to, chunk = stop, self._chunk(stop)
        uncommitted = stop - self._committed_to
        if not self._prefix and not quality.has_clear_speech(chunk):
            if uncommitted > PASSES.overdue_samples:
                return await self._decode_as_window(self._late_pause())
            return Update()

        hypothesis = await self._recognize(chunk)
        if not hypothesis.timed and chunk.num_samples > COMMITS.untimed_max_samples:
            self._tail = hypothesis.part(self._prefix_length)
            return await self._commit_all(self._late_pause())
        if self._has_gone_wrong(hypothesis):
            self._tail = None
            if uncommitted > PASSES.gone_wrong_samples:
                return await self._decode_as_window(self._late_pause())
            return Update()

        last_tail = self._tail.words if self._tail else ()
        guesses_ahead = self._transcriber.recognizer.capabilities.guesses_ahead
        num_stable = stability.num_stable_tokens(
            hypothesis, self._prefix_length, last_tail, guesses_ahead=guesses_ahead
        )
        update = self._commit(hypothesis, num_stable)
        self._trim()
        if hypothesis.timed and stop - self._committed_to > PASSES.overdue_samples:
            return _joined(update, await self._decode_as_window(self._late_pause()))
        tail = self._tail.tokens if self._tail else ()
        return replace(update, tail=self._committed_text.tail_text(tail, starts_utterance=not self._text))

    async def finish(self, stop: int) -> Update:
        """Commit all words up to `stop`, where the speech has ended."""
        self.decoded_to = stop
        return await self._commit_all(stop)

    def corrected(self, update: Update, *, ended: bool = False) -> Update:
        """Apply the caller's replacements. Text that may yet become a match stays in the tail."""
        text, words, logprobs = self._corrector.add(update.text, update.words, update.logprobs, ended=ended)
        return Update(text=text, words=words, logprobs=logprobs, tail=self._corrector.preview(update.tail))

    def restart(self, position: int) -> None:
        """Go on from `position`, with no prefix and no draft."""
        self.start = self._committed_to = position
        self.decoded_to = max(self.decoded_to, position)
        self._prefix = self._tail = None

    def transcript(self, end: int) -> Transcript:
        """Return what it has committed. The duration is that of the session up to `end`."""
        segments = join_sentences(self._segments)
        return Transcript(
            text=self._text,
            language=next(iter(languages_of(segments)), self.language.code),
            duration=to_seconds(end),
            task=self._options.task,
            segments=segments,
            timed=self._timed,
            skipped=list(self._skipped),
            tokens=[token for segment in segments for token in segment.tokens],
            prompt_tokens=self._prompt_tokens,
            warnings=list(self._warnings),
            finish_reason="stop",
        )

    @property
    def _prefix_length(self) -> int:
        return len(self._prefix.tokens) if self._prefix else 0

    def _chunk(self, stop: int) -> AudioChunk:
        return AudioChunk(self._audio, 0, ((self.start, stop),))

    async def _recognize(self, chunk: AudioChunk) -> Hypothesis:
        """Make one pass, with the committed words as its prefix and the last pass's tail as its draft."""
        recognizer = self._transcriber.recognizer
        new_tokens = PASSES.base_tokens + chunk.num_samples * PASSES.tokens_per_second // SAMPLE_RATE
        request = RecognizeRequest(
            chunk=chunk,
            options=self._options,
            context=self._committed_text.prompt_context(self._prefix_length),
            language=Language(self.language.code),  # Once it is fixed, its doubt delays no more commits.
            language_spans=self._spans_to_check(chunk),
            temperature=self._options.sampling.temperature,
            fold=recognizer.can_fold(chunk),
            max_tokens=self._prefix_length + new_tokens,
            draft=self._tail.tokens if self._tail else (),
            seed_key=(self.start,),
            group=self._group,
        )
        hypothesis = await recognize_as_asked(recognizer, request.continuing(self._prefix))
        self._prompt_tokens = max(self._prompt_tokens, hypothesis.prompt_tokens)
        return hypothesis

    def _spans_to_check(self, chunk: AudioChunk) -> tuple[Span, ...]:
        """Return the stretches whose language may yet change: those with no committed word."""
        if not (self.language.code and self._transcriber.follows_language(self._options)):
            return ()
        spans = language_spans(chunk, COMMITS.new_stretch_samples)
        committed_end = self._committed_to - self.start
        return tuple(span for span in spans if span[0] + COMMITS.new_stretch_samples > committed_end)

    def _has_gone_wrong(self, hypothesis: Hypothesis) -> bool:
        committed_end, in_order = self._committed_to - self.start, self._options.task == "transcribe"
        return stability.has_gone_wrong(hypothesis, self._prefix_length, committed_end, in_order=in_order)

    async def _commit_all(self, stop: int) -> Update:
        """Commit everything up to `stop`, and restart there."""
        if stop <= self.start:
            return Update()
        chunk = self._chunk(stop)
        if not self._prefix and not quality.has_clear_speech(chunk):
            return await self._decode_as_window(stop)
        hypothesis = await self._recognize(chunk)
        if self._has_gone_wrong(hypothesis) or (not self._prefix and quality.is_doubtful(hypothesis)):
            return await self._decode_as_window(stop)
        update = self._commit(hypothesis, len(hypothesis.tokens))
        self.restart(stop)
        return update

    def _commit(self, hypothesis: Hypothesis, num_tokens: int) -> Update:
        """Make the first `num_tokens` final, and keep the rest as the tail."""
        first = self._prefix_length
        self._tail = hypothesis.part(num_tokens)
        if num_tokens == first:
            return Update()
        self._settle_language(hypothesis.language)
        self._prefix = hypothesis.part(0, num_tokens)
        if not hypothesis.timed:
            self._committed_to = self.decoded_to
        elif self._prefix.words:
            self._committed_to = self.start + position_after(self._prefix, len(self._prefix.words))
        logprobs = hypothesis.logprobs
        if hypothesis.words and quality.is_unsure(logprobs) and quality.is_unsure(logprobs[first:num_tokens]):
            warning = f"{to_seconds(self.start):.1f} s onward: the model was unsure of its words"
            if warning not in self._warnings[-1:]:
                self._warnings.append(warning)
        return self._add(finished_piece(hypothesis, first, num_tokens))

    def _add(self, piece: TextPiece) -> Update:
        update, segments = self._committed_text.add(piece)
        self._text += update.text
        self._segments += segments
        self._timed = self._timed and piece.timed
        return update

    def _settle_language(self, language: Language) -> None:
        if self.language.code is None:
            self.language = language

    def _trim(self) -> None:
        """Let go of early committed audio, so that the cost of a pass does not grow with the utterance."""
        if (prefix := self._prefix) is None:
            return
        num_words = stability.words_to_trim(prefix, self._committed_to - self.start)
        if cut := position_after(prefix, num_words):
            first_kept = prefix.tokens_in_words(num_words)
            self._prefix = prefix.part(first_kept, samples=(cut, prefix.chunk.num_samples))
            self.start += cut

    def _late_pause(self) -> int:
        """Return where to end a stretch that cannot go on: at a pause near its end, after its commits."""
        length = self.decoded_to - self.start
        search = min(PASSES.pause_search_samples, length // 2)
        earliest = max(self._committed_to - self.start, length - search)
        return self.start + best_pause(self._chunk(self.decoded_to), earliest, length)

    async def _decode_as_window(self, stop: int) -> Update:
        """Commit everything up to `stop` with a file's retries and warnings, and restart there."""
        # Without times the committed words cannot be cut off, so they stay as the window's prefix.
        prefix = self._prefix if self._prefix and not self._prefix.timed else None
        start = self.start if prefix else self._committed_to
        update = Update()
        if stop > start:
            result = await self._transcriber.run_window(self._window_task(start, stop, prefix))
            for piece in result.pieces:
                update = _joined(update, self._add(piece))
            if self.language.code not in (None, result.language.code):
                self.language = Language(result.language.code)  # A change is made only on good evidence.
            self._settle_language(result.language)
            self._warnings += result.warnings
            self._skipped += [Skipped.of_samples(*span) for span in result.skipped]
            if result.doubtful:  # Or one loop would spread to all that follows.
                self._committed_text.forget_earlier_text()
        self.restart(stop)
        return update

    def _window_task(self, start: int, stop: int, prefix: Hypothesis | None) -> WindowTask:
        chunk = AudioChunk(self._audio, 0, ((start, stop),))
        if quality.has_clear_speech(chunk):
            context = self._committed_text.prompt_context(len(prefix.tokens) if prefix else 0)
        else:  # For mere noise, the model would say the earlier text again.
            context = self._committed_text.prompt_context_without_earlier_text()
        tracker = None
        if self._transcriber.follows_language(self._options) and not prefix:
            recognizer, candidates = self._transcriber.recognizer, self._options.languages
            tracker = LanguageTracker(recognizer, candidates, self._group, self.language, first_turn=start)
        return WindowTask(
            index=start,
            chunk=chunk,
            options=self._options,
            context=context,
            language=self.language,
            group=self._group,
            tracker=tracker,
            context_after_change=self._committed_text.prompt_context_without_earlier_text(),
            streaming=prefix is not None,
            prefix=prefix,
        )


def _joined(first: Update, second: Update) -> Update:
    return Update(
        text=first.text + second.text,
        words=first.words + second.words,
        logprobs=first.logprobs + second.logprobs,
    )
