"""The interface through which speech code reaches a model, and the values that pass through it.

Nothing here imports the engine or PyTorch. Positions count samples from the start of a chunk.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple, Protocol, Self

from stapes.audio.chunking import AudioChunk, Span
from stapes.models.interfaces import PromptContext
from stapes.models.prompt import Boosts
from stapes.speech.options import TranscriptionOptions
from stapes.speech.words import TokenWord, split_words

# The model ended by itself, reached a token limit, or was stopped in a loop.
FinishReason = Literal["stop", "length", "repetition"]

# No prompt context is longer, whatever the model allows: every token of it is read again for each window.
MAX_CONTEXT_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model can do. The transcriber refuses any option that needs more, and retries within it."""

    max_window_samples: int
    prompts: bool = False  # it can be given a prompt and earlier text
    hotwords: bool = False
    sampling: bool = False  # it has a temperature, penalties and the like
    beams: bool = False
    translation: bool = False
    itn: bool = False  # inverse text normalisation can be turned off
    language_detection: bool = False
    priorities: bool = True  # its engine serves urgent work first, rather than all in the order of arrival
    # For a request that names no language: the only one that the model knows, or the one it was tuned for.
    default_language: str | None = None
    # It may pass over a sentence without a sign of doubt, which shows only in the finished text's times.
    skips_sentences: bool = False
    # It may finish a sentence whose audio is cut off, and be sure of words that it has not heard.
    guesses_ahead: bool = True
    # The model may say that there is no speech and still write text, which then counts.
    writes_after_no_speech: bool = False


class Group(NamedTuple):
    """A recording or a session, as the engine knows it. Groups of one priority take turns."""

    id: int = 0
    priority: int = 0


class Language(NamedTuple):
    code: str | None  # None if it is not known, or the model named none
    probability: float = 1.0  # of the model's choice; 1 if the model did not choose


UNKNOWN_LANGUAGE = Language(None)

# The probability of each language, by its code. A model may give only its likeliest, or none at all.
LanguageScores = Mapping[str, float]


class Token(NamedTuple):
    id: int
    bytes: bytes  # of UTF-8, not always a whole character
    logprob: float
    # Where it is spoken. There may be a pause before the next token. None if the model cannot tell.
    span: Span | None = None
    special: bool = False  # a stop token or the like, which stands for no text


class Preamble(NamedTuple):
    """What a model wrote before its transcript, such as `The audio says: "`. Only its recognizer reads it."""

    token_ids: tuple[int, ...] = ()
    closing: re.Pattern[str] | None = None  # matches what would close it at the end of the answer


NO_PREAMBLE = Preamble()


@dataclass(frozen=True, kw_only=True)
class RecognizeRequest:
    """One pass of the model over a chunk of at most `max_window_samples`."""

    chunk: AudioChunk
    options: TranscriptionOptions
    context: PromptContext
    # If it is unknown, the model chooses among `options.languages`, or among all if those are empty.
    language: Language = UNKNOWN_LANGUAGE
    language_spans: tuple[Span, ...] = ()  # stretches whose own languages are wanted; it may be ignored
    temperature: float = 0.0  # in place of the one in `options`
    fold: bool = False  # whether to fold the window's padding; see `Recognizer.can_fold`
    fold_pauses: bool = True  # whether folding may take the pauses too, and keep less of the padding
    max_tokens: int | None = None  # the prefix included; None leaves it to the model's own limit
    prefix: tuple[Token, ...] = ()  # the result must begin with these
    preamble: Preamble = NO_PREAMBLE  # what came before the prefix
    draft: tuple[Token, ...] = ()  # a guess at what follows the prefix; it may be ignored
    seed_key: tuple[int, ...] = ()  # with the seed and the position, it alone decides a random draw
    group: Group = field(default_factory=Group)
    # Set if the same audio may come again under this key, so that its encoding is worth keeping.
    retry_key: int | None = None

    def continuing(self, committed: "Hypothesis | None") -> Self:
        """Return the same request, made to go on from text that is final, in that text's language."""
        if committed is None:
            return self
        return replace(
            self, prefix=committed.tokens, preamble=committed.preamble, language=committed.language
        )


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """The text that one request gave for a chunk, or a part of that text."""

    chunk: AudioChunk
    tokens: tuple[Token, ...]
    language: Language
    span_languages: tuple[LanguageScores, ...]  # for the request's `language_spans`, if the model can tell
    finish_reason: FinishReason | None  # None while it is still being written
    no_speech_prob: float  # 0 if the model does not report it
    prompt_tokens: int
    preamble: Preamble
    # How it was asked for.
    temperature: float
    had_context: bool

    @classmethod
    def for_request(
        cls,
        request: RecognizeRequest,
        tokens: Sequence[Token],
        *,
        language: Language | None = None,
        span_languages: tuple[LanguageScores, ...] = (),
        finish_reason: FinishReason | None = "stop",
        no_speech_prob: float = 0.0,
        prompt_tokens: int = 0,
        preamble: Preamble = NO_PREAMBLE,
    ) -> Self:
        """Make the answer to `request`. Its language is the request's, unless another is given."""
        return cls(
            chunk=request.chunk,
            tokens=tuple(tokens),
            language=language or request.language,
            span_languages=span_languages,
            finish_reason=finish_reason,
            no_speech_prob=no_speech_prob,
            prompt_tokens=prompt_tokens,
            preamble=preamble,
            temperature=request.temperature,
            had_context=request.context.has_text,
        )

    @property
    def num_generated(self) -> int:
        """The tokens that count towards a limit."""
        return len(self.preamble.token_ids) + len(self.tokens)

    @cached_property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(token.id for token in self.tokens)

    @cached_property
    def logprobs(self) -> tuple[float, ...]:
        return tuple(token.logprob for token in self.tokens)

    @cached_property
    def timed(self) -> bool:
        return all(token.span is not None for token in self.tokens)

    @cached_property
    def words(self) -> tuple[TokenWord, ...]:
        return split_words([token.bytes for token in self.tokens])

    @cached_property
    def avg_logprob(self) -> float:
        return fmean(self.logprobs) if self.tokens else 0.0

    @cached_property
    def compression_ratio(self) -> float:
        text = b"".join(token.bytes for token in self.tokens).strip()
        return len(text) / len(zlib.compress(text))

    def token_span(self, index: int) -> Span:
        span = self.tokens[index].span
        assert span is not None, "only a timed hypothesis has spans"
        return span

    def word_start(self, word: TokenWord) -> int:
        return self.token_span(word.first)[0]

    def word_end(self, word: TokenWord) -> int:
        """Return where the word's last spoken token ends. Punctuation after it takes no time."""
        return self.token_span(word.spoken_stop - 1)[1]

    def tokens_in_words(self, num_words: int) -> int:
        """Count the tokens of the first `num_words` words."""
        return self.words[num_words - 1].stop if num_words > 0 else 0

    def words_in_tokens(self, num_tokens: int) -> int:
        """Count the words that begin within the first `num_tokens` tokens."""
        return sum(1 for word in self.words if word.first < num_tokens)

    def part(self, first: int, stop: int | None = None, samples: Span | None = None) -> Self:
        """Return `tokens[first:stop]` as the text of `samples`, or else of the whole chunk."""
        tokens = self.tokens[first:stop]
        if samples is None:
            return replace(self, tokens=tokens)
        return replace(
            self,
            chunk=self.chunk.part(*samples),
            tokens=tuple(moved_into(samples, token) for token in tokens),
            # The prompt is counted once, with the part that begins the chunk.
            prompt_tokens=self.prompt_tokens if samples[0] == 0 else 0,
        )


def moved_into(samples: Span, token: Token) -> Token:
    """Clip the token's span to `samples`, and count it from their start."""
    if token.span is None:
        return token
    start, stop = samples
    begin, end = (min(max(position, start), stop) - start for position in token.span)
    return token._replace(span=(begin, end))


OnPartial = Callable[[Hypothesis], None]


class PromptBuilder(Protocol):
    """Makes the prompt context of each window of one recording or session."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """What had to be left out of the caller's prompt and hotwords."""

    def build(self, earlier: Sequence[Token] = ()) -> PromptContext:
        """Return the context for a window that follows the `earlier` text."""


@dataclass(frozen=True)
class NoPrompt:
    """The `PromptBuilder` of a model that takes no prompt."""

    boosts: Boosts | None = None
    warnings: tuple[str, ...] = ()

    def build(self, earlier: Sequence[Token] = ()) -> PromptContext:
        return PromptContext(boosts=self.boosts)


class Recognizer(Protocol):
    """A speech model. `capabilities` and `validate` must work while the model is still loading."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def max_concurrency(self) -> int:
        """The requests that can run at once."""

    @property
    def full_batch_size(self) -> int:
        """The requests beyond which a larger batch gains little."""

    def validate(self, options: TranscriptionOptions) -> list[str]:
        """Refuse by field name what `capabilities` cannot express, such as a language. Return warnings."""

    def prompt_builder(self, options: TranscriptionOptions) -> PromptBuilder:
        """Prepare the caller's prompt and hotwords, once for all windows. It may be called on a thread."""

    def can_fold(self, chunk: AudioChunk) -> bool:
        """Say whether the model pads this chunk, and can save work by folding that padding."""

    async def detect_language(
        self, chunk: AudioChunk, candidates: tuple[str, ...], group: Group
    ) -> LanguageScores:
        """Score the `candidates`, or all languages if there are none. It needs `language_detection`."""

    async def recognize(self, request: RecognizeRequest, on_partial: OnPartial | None = None) -> Hypothesis:
        """Transcribe the request's chunk. Cancelling the call stops the model's work on it.

        `on_partial` may be called with the tokens so far, any number of times or never. Their ids must be
        the first of the result's.
        """
