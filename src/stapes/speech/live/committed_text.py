"""The text that a live session has committed, as far as later text depends on it."""

from collections.abc import Sequence
from dataclasses import replace

from stapes.models.interfaces import PromptContext
from stapes.speech.live.events import Update
from stapes.speech.recognizers.base import PromptBuilder, Token
from stapes.speech.segments import TextPiece, make_segments
from stapes.speech.transcript import Segment, TokenLogprob
from stapes.speech.transcript_builder import TextJoiner
from stapes.speech.words import takes_space

# The earlier text in a prompt. More costs time at every pass, and spreads mistakes.
_CONTEXT_TOKENS = 64
# Kept to take that from, since the latest tokens are a pass's prefix and no part of its prompt.
_KEPT_TOKENS = 512


class CommittedText:
    """Joins pieces into one text across utterances, keeps word times in order, and gives prompt contexts."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        self._prompt_builder = prompt_builder
        self._joiner = TextJoiner()
        self._language: str | None = None  # of the last piece
        self._earlier: tuple[Token, ...] = ()
        self._last_word_end = 0.0

    def set_prompt_builder(self, prompt_builder: PromptBuilder) -> None:
        self._prompt_builder = prompt_builder

    def prompt_context(self, prefix_length: int) -> PromptContext:
        """Return the context for a pass whose own audio holds the last `prefix_length` tokens."""
        earlier = self._earlier[: max(len(self._earlier) - prefix_length, 0)]
        return self._prompt_builder.build(earlier[-_CONTEXT_TOKENS:])

    def prompt_context_without_earlier_text(self) -> PromptContext:
        return self._prompt_builder.build()

    def forget_earlier_text(self) -> None:
        self._earlier = ()

    def add(self, piece: TextPiece) -> tuple[Update, list[Segment]]:
        """Commit a piece. Return it as an update, and as segments."""
        if not piece.continues:  # The model started afresh, and may have written no space.
            self._joiner.end_piece(self._language)
        if piece.language != self._language:  # Text in one language would draw the model back from the next.
            self.forget_earlier_text()
        self._language = piece.language
        text = ""
        logprobs: list[TokenLogprob] = []
        text_length = 0  # in tokens, without a stop token at the end
        for count, token in enumerate(piece.tokens, start=1):
            if token.bytes:
                more_text, more_logprobs = self._joiner.add(token.bytes, token.logprob)
                text += more_text
                logprobs += more_logprobs
                text_length = count
        self._earlier = (*self._earlier, *piece.tokens[:text_length])[-_KEPT_TOKENS:]
        segments = [self._in_order(segment) for segment in make_segments(piece)]
        words = tuple(word for segment in segments for word in segment.words)
        return Update(text=text, words=words, logprobs=tuple(logprobs)), segments

    def _in_order(self, segment: Segment) -> Segment:
        """Move words that begin before the last one ended, since each pass has its own times."""
        words = []
        for word in segment.words:
            start = max(word.start, self._last_word_end)
            self._last_word_end = max(word.end, start)
            words.append(replace(word, start=start, end=self._last_word_end))
        return replace(segment, words=words, start=words[0].start, end=words[-1].end)

    def tail_text(self, tail: Sequence[Token], *, starts_utterance: bool) -> str:
        """Return the text of uncommitted tokens, spaced to follow what is committed."""
        text = b"".join(token.bytes for token in tail).decode(errors="ignore").rstrip()
        if not self._joiner.last_text:
            return text.lstrip()
        if not (starts_utterance and text):
            return text
        space = " " if takes_space(self._joiner.last_text, self._language) else ""
        return space + text.lstrip()
