"""What the engine's model runner gives a model, and what it gets back."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from stapes.models.prompt import Audio
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys

# The samples at which each token starts and ends, in order. There may be a pause between two tokens.
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class Encoded:
    """The encoder's output for several clips, with their rows end to end."""

    rows: Tensor
    key_bias: Tensor | None = None  # added to each row's attention scores; see whisper/folding.py
    # If the encoder can align text, a function for each clip. It takes the transcript's tokens, and gives the
    # sample at which each begins and then where the last ends.
    aligners: Sequence[Callable[[list[int]], list[int]]] = ()
    aligner_bytes: int = 0  # the memory that any one of the aligners keeps alive


@dataclass(frozen=True)
class Batch:
    """The new positions of several sequences, end to end."""

    inputs: Tensor  # [rows, hidden]: embedded tokens, audio or the caller's embeddings
    positions: Tensor
    slots: Tensor  # where each row's key and value go in the pool
    self_attn_keys: PagedKeys
    cross_attn_keys: PagedKeys | None  # None for a model that has the audio in its prompt
    scored_rows: Tensor  # the rows whose logits are wanted


@dataclass(frozen=True)
class AlignmentRequest:
    """A finished sequence whose tokens are to be aligned with its audio."""

    slots: list[int]  # the cache slots of its positions; the last `count` predicted the tokens
    count: int  # of the tokens
    audio_pages: list[int]
    clip: Audio


@dataclass(frozen=True)
class SpanRequest:
    """A token that stands alone at the first position, and hears only one span of a clip."""

    token: int
    audio_pages: list[int]
    clip: Audio
    span: tuple[int, int]  # in samples


class Model(Protocol):
    """The forward passes of a next-token decoder and of its audio encoder."""

    cache_shape: CacheShape

    def embed(self, tokens: Tensor) -> Tensor:
        """Look up the tokens' embeddings, as [tokens, hidden]."""

    def encode(self, clips: list[Audio]) -> Encoded:
        """Run the audio encoder on all the clips at once."""

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        """Run the decoder, and return the logits as [scored rows, vocabulary]."""


@runtime_checkable
class CrossAttending(Protocol):
    """The further methods of a model whose decoder reads the audio through cross-attention."""

    def encode_in_layers(self, clips: list[Audio]) -> Generator[None, None, Encoded]:
        """`Model.encode`, with a pause after each layer."""

    def store_audio(self, encoded: Encoded, slots: Tensor, cache: PagedCache) -> None:
        """Write cross-attention keys and values."""

    def listen(self, requests: list[SpanRequest], cache: PagedCache) -> Tensor:
        """The logits that follow each request's token. Nothing is written to the cache."""

    def align(self, requests: list[AlignmentRequest], cache: PagedCache) -> list[Callable[[], Spans]]:
        """Start aligning finished sequences. Their pages may be freed as soon as this returns.

        Each function waits for its result, which has a span for each generated token.
        """


@runtime_checkable
class Padded(Protocol):
    """The further members of a model that can treat the padding of a folded clip as a constant."""

    max_constant_layers: int

    def use_constant_padding(self, speech: Audio, layers: int) -> None:
        """From now on, take the padding in so many of the encoder's layers from a window with `speech`."""
