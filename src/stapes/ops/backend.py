"""What a model may ask of a back end.

Activations are float32 matrices on its device, with one row per position. Only the results of `inner` layers,
and what the operations make of them, may have its 16-bit type.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.group import Group


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype = torch.float32  # of the cache, and of weights that are not quantised
    int8: bool = False


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float
    centred: bool = True  # an RMS norm is not

    def on(self, device: torch.device) -> Self:
        return replace(self, weight=self.weight.float().to(device), bias=self.bias.float().to(device))


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each head."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class LinearWeights:
    """One fused layer, as read from a checkpoint: gelu(norm(x) @ weight.T + bias)."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: LayerNorm | None = None
    gelu: bool = False
    keep_float32: bool = False  # for small layers at the input, where rounding would cost most
    many_rows: bool = False  # a hint: the layer runs on hundreds of rows at a time
    inner: bool = False  # whether only the operations, other layers or the ranks' sum read the result
    input_sizes: NDArray[np.float32] | None = None  # of each channel, before the norm's weight, if measured


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Backend(Protocol):
    """Layers are built from loaders, not tensors, so that the back end decides when weights are read
    and in what form they are kept."""

    name: str
    isa: str | None
    precision: Precision
    device: torch.device
    group: Group

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        """For one checkpoint and rank, equal keys must mean equal layers. One without is never cached.

        Layers whose keys have the same first line take each other's place in the cache.
        """

    def embedding(self, load: Callable[[], Tensor]) -> Callable[[Tensor], Tensor]:
        """A look-up from indices to rows."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        """Full attention within each sequence, where sequence i is rows offsets[i] to offsets[i + 1].

        `offsets` stay in main memory.
        """

    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None: ...

    def paged_attention(self, q: Tensor, keys: PagedKeys, cache: PagedCache, layer: int) -> Tensor: ...

    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(the first half of each row) times the second half."""

    def rotate_heads(self, x: Tensor, turns: Tensor, norm: HeadNorm | None) -> Tensor:
        """Rotary positions. Each row of `turns` is cosines and then sines, and as long as a head."""

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        """Each column of one sequence, convolved with its column of `taps`. Zeros lie beyond its ends."""
