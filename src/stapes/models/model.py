"""The forward passes that the engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from stapes.models.prompt import Audio
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys


@dataclass(frozen=True)
class Encoded:
    """Clips' rows, end to end."""

    rows: Tensor
    key_bias: Tensor | None = None
    # If the model can tell: for each clip, from the tokens of its transcript to `Progress.times`.
    timers: Sequence[Callable[[list[int]], list[int]]] = ()


@dataclass(frozen=True)
class Batch:
    """The new positions of several sequences, end to end."""

    inputs: Tensor  # [rows, hidden]: embedded tokens, audio or the caller's embeddings
    positions: Tensor
    slots: Tensor  # where each row's key and value go in the pool
    own_keys: PagedKeys
    audio_keys: PagedKeys | None
    scored_rows: Tensor  # the rows whose logits are wanted


@dataclass(frozen=True)
class Spoken:
    """A finished sequence whose tokens are to be timed."""

    slots: list[int]  # of its positions, of which the last `count` predicted the tokens
    count: int
    audio_pages: list[int]
    samples: int


class Model(Protocol):
    cache_shape: CacheShape

    def embed(self, tokens: Tensor) -> Tensor: ...

    def encode(self, clips: list[Audio]) -> Encoded: ...

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        """Logits, [scored rows, vocabulary]."""


@runtime_checkable
class CrossAttending(Protocol):
    """What a model has as well if its audio takes no positions in the prompt."""

    def store_audio(self, encoded: Encoded, slots: Tensor, cache: PagedCache) -> None:
        """Write cross-attention keys and values."""

    def times(self, spoken: list[Spoken], cache: PagedCache) -> list[Callable[[], list[int]]]:
        """For each, what will give the sample at which each token begins, and then where the last ends.

        Their pages may be given up at once.
        """
