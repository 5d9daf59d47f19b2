"""A request's state inside the engine."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stapes.engine.decoder.encoder_cache import CacheEntry
from stapes.engine.hotwords.trie import Watched
from stapes.engine.messages import EngineOutput, FinishReason, GenerateRequest
from stapes.engine.sampling import Candidate
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import DecoderSpec
from stapes.models.prompt import Audio, Choice, Embeddings, SpanProbe, TokenProbe, Tokens
from stapes.ops.pages import PAGE_TOKENS
from stapes.utils.repetition import repeating_tails

# Looking for a loop scans the output, so it is done only every so many tokens.
_TOKENS_PER_REPEAT_CHECK = 8
# A loop ends generation only after this many rounds, however long its phrase is.
_MIN_LOOP_ROUNDS = 4


class BeamCopy(NamedTuple):
    """Before the next step, `target` needs the keys and values of `source` from position `start` on."""

    source: int
    target: int
    start: int


@dataclass
class OutputBuffer:
    """Collects the fields of a sequence's next `EngineOutput`."""

    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[tuple[Candidate, ...]] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)
    choice_logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    probe_prob: float | None = None
    span_logprobs: tuple[tuple[float, ...], ...] = ()
    spans: tuple[tuple[int, int], ...] = ()

    def freeze(self) -> EngineOutput:
        return EngineOutput(
            self.id,
            tuple(self.tokens),
            tuple(self.logprobs),
            tuple(self.top_logprobs),
            tuple(self.choices),
            tuple(self.choice_logprobs),
            self.finish_reason,
            self.probe_prob,
            self.span_logprobs,
            self.spans,
        )


class Sequence:
    """The tokens and pages of one request. It has one beam, unless it is a `BranchingSequence`."""

    def __init__(self, request: GenerateRequest, spec: DecoderSpec) -> None:
        self.request = request
        # One entry per position. None where there is no token id: audio, embeddings, an open choice.
        self.beams: list[list[int | None]] = [[]]
        self.beam_width = 1  # the beams that it has pages for
        self.copies: list[BeamCopy] = []
        self.probe: tuple[int, int] | None = None  # the position that predicts the token, and the token
        self.span_probe: SpanProbe | None = None  # until it has been answered
        self.inserts: dict[range, Audio | Embeddings] = {}  # by the positions that their rows take
        self.open_choices: dict[int, Choice] = {}  # by position, until the model has filled them
        self.clips = request.clips
        self.encoder_rows = 0
        for part in request.prompt:
            match part:
                case Tokens(ids):
                    self.tokens.extend(ids)
                case Choice():
                    self.open_choices[len(self.tokens)] = part
                    self.tokens.append(None)
                case TokenProbe(token):
                    self.probe = len(self.tokens) - 1, token
                case SpanProbe():
                    self.span_probe = part
                case Embeddings():
                    self._insert(part, len(part.rows))
                case Audio():
                    rows = spec.audio_rows(len(part.samples), part.fold, part.pauses)
                    self.encoder_rows += rows
                    if not spec.cross_attention:
                        self._insert(part, rows)
        self.cross_rows = self.encoder_rows if spec.cross_attention else 0
        if not self.tokens or 0 in self.open_choices or (self.probe and self.probe[0] < 0):
            raise InvalidRequestError("the prompt must begin with tokens or embeddings", param="prompt")
        self.prompt_length = len(self.tokens)
        self.tokens.extend(request.forced)

        self.draft: tuple[int, ...] = ()  # emptied once it has been checked
        self.num_computed = 0  # positions whose keys and values are in the pool
        self.num_published = 0  # pages that others may share
        self.pages: list[int] = []  # interleaved: page i belongs to beam i % beam_width
        self.cross_pages: list[int] = []  # for the audio's keys and values, with cross-attention
        self.encoder_entry: CacheEntry | None = None  # where its clip's encoder output is kept for a retry
        # A long recording's window is encoded a layer at a time, so that urgent work can come in between.
        self.is_encoding = False
        self.encoder_layers: Iterator[None] | None = None  # It stays set once the audio is in the pool.
        self.unreported = OutputBuffer(request.id)

    def _insert(self, part: Audio | Embeddings, rows: int) -> None:
        self.inserts[range(len(self.tokens), len(self.tokens) + rows)] = part
        self.tokens.extend([None] * rows)

    @property
    def tokens(self) -> list[int | None]:
        """The first beam's positions: the prompt, then the output."""
        return self.beams[0]

    @cached_property
    def page_keys(self) -> list[bytes]:
        """A digest of all that the prompt holds up to the end of each whole page that may be shared."""
        if self.cross_rows or self.beam_width > 1:
            return []
        # The positions that give a token or a probe's probability must be computed.
        shareable = min(self.num_known, self.prompt_length) - 1
        if self.probe:
            shareable = min(shareable, self.probe[0])
        if self.request.timed:  # Timing needs the encoder to have run.
            shareable = min([shareable, *(span.start for span in self.inserts)])
        digest, keys = hashlib.sha256(), []
        for start in range(0, shareable - PAGE_TOKENS + 1, PAGE_TOKENS):
            digest.update(repr(self.tokens[start : start + PAGE_TOKENS]).encode())
            for span, part in self.inserts.items():
                if start <= span.start < start + PAGE_TOKENS:
                    content = part.pcm if isinstance(part, Audio) else part.data
                    digest.update(f"{type(part).__name__} {span} {len(content)}".encode())
                    digest.update(content)
            keys.append(digest.digest())
        return keys

    def beam_pages(self, beam: int) -> list[int]:
        return self.pages[beam :: self.beam_width]

    @property
    def num_top_tokens(self) -> int:
        """How many of the likeliest tokens it needs, besides any that is drawn."""
        return 0 if self.open_choices else self.request.top_logprobs

    def watched(self, tokens: list[int | None]) -> list[Watched]:
        """Groups of tokens that may follow a beam's `tokens`. It needs the most promising few of each."""
        return []

    @property
    def num_known(self) -> int:
        """How many positions can be computed before the model must supply the next."""
        return min(self.open_choices, default=len(self.tokens))

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def accept(self, candidates: list[list[Candidate]], max_length: int) -> None:
        """Fill position `num_known` from the sampler's candidates for each beam."""
        if not self.open_choices:
            self._extend(candidates, max_length)
            return
        position, (token, logprob) = self.num_known, candidates[0][0]
        choice = self.open_choices.pop(position)
        ending = choice.endings[choice.candidates.index(token)] if choice.endings else ()
        self.tokens[position : position + 1] = [token, *ending]
        self.prompt_length += len(ending)
        self.unreported.choices.append(token)
        self.unreported.choice_logprobs.append(logprob)

    def _extend(self, candidates: list[list[Candidate]], max_length: int) -> None:
        token, logprob = candidates[0][0]
        self.tokens.append(token)
        self.unreported.tokens.append(token)
        self.unreported.logprobs.append(logprob)
        if self.request.top_logprobs:
            self.unreported.top_logprobs.append(tuple(candidates[0][1:]))
        self.unreported.finish_reason = self._finish_reason(self.tokens, max_length)

    def follows_draft(self, drafted: int) -> bool:
        """Whether it has just taken the `drafted` token, so that the next position is computed already."""
        return not self.unreported.finish_reason and self.tokens[-1] == drafted

    def _finish_reason(self, tokens: list[int | None], max_length: int) -> FinishReason | None:
        request, generated = self.request, len(tokens) - self.prompt_length
        if tokens[-1] in request.stop_tokens:
            return "stop"
        if request.max_repeat_tokens and generated % _TOKENS_PER_REPEAT_CHECK == 0:
            for period, length in repeating_tails(tokens[self.prompt_length :]):
                if length >= max(request.max_repeat_tokens, _MIN_LOOP_ROUNDS * period):
                    return "repetition"
        return "length" if generated >= request.max_tokens or len(tokens) >= max_length else None

    def take_output(self) -> EngineOutput | None:
        """What has not been reported yet, if it is time to report it."""
        output = self.unreported
        is_urgent = output.finish_reason or output.choices or output.span_logprobs
        if is_urgent or len(output.tokens) >= self.request.tokens_per_report:
            self.unreported = OutputBuffer(self.request.id)
            return output.freeze()
        return None
