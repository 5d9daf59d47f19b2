"""The operations that models are written in. Each back end implements all of them.

Activations are float32 matrices on the back end's device, with one row per position. Only the outputs of
`inner` layers, and what the operations make of those, may have the back end's 16-bit type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.group import Group

Result = TypeVar("Result")
Activation = Literal["gelu", "silu", "relu"]
# The columns that a table of relative positions has to spare at each end, for the kernels' whole tiles.
SPARE_POSITIONS = 32


@dataclass(frozen=True)
class Precision:
    """How weights and the KV cache are stored."""

    dtype: torch.dtype = torch.float32  # of the cache, and of weights that are not quantised
    int8: bool = False


@dataclass(frozen=True)
class LayerNorm:
    """The weights of a layer norm or an RMS norm."""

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
    """One fused layer, as read from a checkpoint: activation(norm(x) @ weight.T + bias)."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: LayerNorm | None = None
    activation: Activation | None = None
    keep_float32: bool = False  # for small layers at the input, where rounding would cost most
    many_rows: bool = False  # a hint: the layer runs on hundreds of rows at a time
    inner: bool = False  # whether only the operations, other layers or the ranks' sum read the result
    input_sizes: NDArray[np.float32] | None = None  # per input channel, from calibration


@dataclass(frozen=True)
class SharedKeys:
    """Keys and values that belong to no sequence. Sequence i also attends to those from `firsts[i]` on."""

    k: Tensor
    v: Tensor
    bias: Tensor
    firsts: Tensor  # in main memory


def halved_frames(frames: Sequence[int]) -> list[int]:
    """Each clip's frames after `Backend.halve`."""
    return [(count + 1) // 2 for count in frames]


class Linear(Protocol):
    """A built layer. It returns its result plus `residual`, if that is given."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Convolution(Protocol):
    """A built convolution. Output row i reads the rows of `x` that `sources[i]` lists, one for each tap.

    An index outside `x` stands for a row of zeros. The residual is added before any ReLU.
    """

    def __call__(self, x: Tensor, sources: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Lstm(Protocol):
    """A built bidirectional LSTM layer. `x` holds sequences of `steps` rows each, end to end."""

    def __call__(self, x: Tensor, steps: int) -> Tensor: ...


class Backend(Protocol):
    """Builds layers and runs the operations between them.

    Layers are built from loader functions instead of tensors, so that the back end decides when weights are
    read and in what form they are kept. A layer that is found in the weight cache is never read.
    """

    name: str
    isa: str | None
    precision: Precision
    device: torch.device
    group: Group

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        """Build a fused linear layer. `key` names it in the weight cache; without one it is not cached.

        For one checkpoint and rank, equal keys must mean equal layers. Layers whose keys have the same first
        line replace each other in the cache.
        """

    def embedding(self, load: Callable[[], Tensor], key: str = "") -> Callable[[Tensor], Tensor]:
        """Build a look-up from indices to rows of the table that `load` returns. `key` is as for `linear`."""

    def convolution(self, weight: Tensor, bias: Tensor, *, relu: bool) -> Convolution:
        """Build a float32 convolution of any shape. `weight` is [outputs, taps, inputs]."""

    def bidirectional_lstm(self, from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> Lstm:
        """Build a float32 layer. Each tensor has the forward and the backward part, with PyTorch's gates."""

    def constants(self, compute: Callable[[], dict[str, Tensor]], key: str) -> dict[str, Tensor]:
        """Tensors that follow from the weights alone. Like a layer, they may come from the weight cache."""

    def decode(
        self, layers: Callable[..., Result], x: Tensor, cache: PagedCache, *inputs: Tensor | PagedKeys
    ) -> Result:
        """Return `layers(x, cache, *inputs)`, which runs a decoder's layers on the rows `x`.

        The back end may replay an earlier call instead. So `layers` must be a method that depends on nothing
        else, and may pass tensors only to layers and operations, whole or as views. Its results last until
        the next call.
        """

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        """Non-causal attention within packed sequences. Sequence i is rows offsets[i] to offsets[i + 1].

        `key_bias` is added to each key's scores. `offsets` stay in main memory.
        """

    def shared_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        key_bias: Tensor,
        shared: SharedKeys,
        head_size: int,
    ) -> Tensor:
        """Like `attention`, but each sequence attends to its part of the `shared` keys as well."""

    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
        """Store each row's key and value in its slot of the paged cache."""

    def paged_attention(self, q: Tensor, keys: PagedKeys, cache: PagedCache, layer: int) -> Tensor:
        """Attention of each query row over the cached positions that `keys` gives it."""

    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(the first half of each row) times the second half."""

    def rotate_heads(self, x: Tensor, cos_sin: Tensor, norm: HeadNorm | None) -> Tensor:
        """Apply `norm` to each head, then the rotary position embedding (RoPE).

        Each row of `cos_sin` holds cosines and then sines, and is as long as a head.
        """

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        """Convolve each column of one sequence with its column of `taps`, padding the ends with zeros."""

    def relative_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        position_bias: Tensor,
        offsets: Tensor,
        head_size: int,
    ) -> Tensor:
        """Like `attention`, but query i's score for key j gains `(q[i] + position_bias) @ r[j - i]`.

        `r[0]` is the middle column of `positions`, which must reach `SPARE_POSITIONS` past any sequence.
        """

    def gated_depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        """A GLU over each row, then `depthwise` within each packed sequence, then the bias and a SiLU."""

    def halve(self, x: Tensor, frames: Sequence[int], filters: Tensor) -> Tensor:
        """A 3 by 3 depthwise convolution with stride 2, over each clip's [frames * bins, channels].

        The clips lie end to end. `filters` has a row for each of the nine taps, and then the bias.
        """

    def halve_twice(self, features: Tensor, frames: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
        """Copy the clips' [frames, bins] to every channel, and apply `halve`, a ReLU and `halve` again."""

    def lstm_cell(self, gates: Tensor, cell: Tensor) -> Tensor:
        """One step of an LSTM, from its summed gates. Each row is the new hidden state, then the new cell."""
