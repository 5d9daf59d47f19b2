"""What a session has committed: its text as it goes out, and the utterance in hand as a transcript."""

from dataclasses import replace

from stapes.models.interfaces import PromptContext
from stapes.speech import quality
from stapes.speech.live.events import Update
from stapes.speech.prompt_context import Context
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job
from stapes.speech.segments import estimated_times, make_segments, merged, seconds
from stapes.speech.transcript import Segment, Skipped, TokenLogprob, Transcript
from stapes.speech.transcript_builder import TextJoiner
from stapes.speech.window import Window
from stapes.speech.words import takes_space

# More costs time at every reading, and spreads mistakes.
_EARLIER_TOKENS = 64
_REMEMBERED_TOKENS = 512


class Record:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._joiner = TextJoiner()
        self._language: str | None = None
        self._earlier: list[int] = []
        self._reached = 0.0  # the end of the last word
        self._begin_utterance()

    def _begin_utterance(self) -> None:
        self._segments: list[Segment] = []
        self._pieces: list[str] = []
        self._skipped: list[Skipped] = []
        self._timed = True
        self.warnings: list[str] = []
        self.prompt_tokens = 0

    def hints(self, forced: int) -> PromptContext:
        """For a reading whose audio holds the last `forced` tokens."""
        earlier = self._earlier[: max(len(self._earlier) - forced, 0)]
        return self.context.hints(earlier[max(len(earlier) - _EARLIER_TOKENS, 0) :])

    def add(self, whole: Hypothesis, first: int, stop: int) -> Update:
        """Commit some of a reading's tokens."""
        timed = bool(whole.times)
        if whole.words and not timed:
            whole = replace(whole, times=estimated_times(whole))
        passage = whole.part((first, stop), (0, whole.excerpt.num_samples))
        if not first:  # The model started afresh, and may have written no space.
            self._joiner.end_passage(self._language)
        self._language = passage.language
        said = [i for i, data in enumerate(passage.token_bytes) if data]
        shown = [self._joiner.add(TokenLogprob(passage.token_bytes[i], passage.logprobs[i])) for i in said]
        self._joiner.forget()
        self._earlier = [*self._earlier, *passage.tokens[: said[-1] + 1 if said else 0]][-_REMEMBERED_TOKENS:]
        self._pieces.append(text := "".join(piece for piece, _ in shown))
        segments = [*map(self._in_order, make_segments(passage, None))]
        self._segments += segments
        self._timed &= timed or not segments
        words = [word for segment in segments for word in segment.words]
        return Update(text=text, words=words, logprobs=[token for _, tokens in shown for token in tokens])

    def _in_order(self, segment: Segment) -> Segment:
        """Each reading has its own times, which must not reach back before those already given."""
        words = []
        for word in segment.words:
            start = max(word.start, self._reached)
            self._reached = max(word.end, start)
            words.append(replace(word, start=start, end=self._reached))
        return replace(segment, words=words, start=words[0].start, end=words[-1].end)

    def tail_text(self, tail: Hypothesis | None) -> str:
        text = b"".join(tail.token_bytes if tail else ()).decode(errors="ignore").rstrip()
        if not (last := self._joiner.text):
            return text.lstrip()
        if any(self._pieces) or not text:
            return text
        return " " * takes_space(last, self._language) + text.lstrip()

    def note_doubt(self, passage: Hypothesis, first: int, stop: int) -> None:
        if (
            passage.words
            and quality.is_unsure(passage.logprobs)
            and quality.is_unsure(passage.logprobs[first:stop])
        ):
            start = passage.excerpt.spans[0][0]
            warning = f"{seconds(start):.1f} s onward: the model was unsure of its words"
            self.warnings += [warning] * (warning not in self.warnings[-1:])

    def note_window(self, window: Window) -> None:
        self.warnings += window.delivery.warnings
        self._skipped += [Skipped(start=seconds(a), end=seconds(b), channel=None) for a, b in window.skipped]
        if window.delivery.doubtful:  # Or one loop would spread to all that follows.
            self.forget_earlier()

    def forget_earlier(self) -> None:
        self._earlier = []

    def end_utterance(self, job: Job, position: int) -> Transcript:
        segments = merged(self._segments)
        transcript = Transcript(
            text="".join(self._pieces),
            language=job.language,
            duration=seconds(position),
            task=job.options.task,
            segments=segments,
            timed=self._timed,
            skipped=self._skipped,
            tokens=[token for segment in segments for token in segment.tokens],
            prompt_tokens=self.prompt_tokens,
            warnings=self.warnings,
            finish_reason="stop",
        )
        self._begin_utterance()
        return transcript
