"""Building fused layers from a checkpoint's tensors, and the layers that several families share."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.mel import LogMel
from stapes.models.prompt import Audio
from stapes.ops.backend import Backend, LayerNorm, Linear, LinearWeights
from stapes.ops.devices import CPU, indices

T = TypeVar("T")

_ROW_SAMPLES = 320  # per encoder row: two mel frames
_NEIGHBOURS = np.array([-1, 0, 1])  # the frames that a convolution of width 3 reads
# A GPU pays for each kernel launch, so it convolves several clips at once. A CPU takes one at a time, whose
# frames then stay in its cache.
_GPU_CLIPS_PER_BATCH = 16


@dataclass(frozen=True)
class LayerReader:
    """Builds layers from the tensors whose names begin with `prefix`."""

    checkpoint: Checkpoint
    ops: Backend
    width: int
    prefix: str
    unbiased: tuple[str, ...] = ()  # the endings of the names of projections that have no bias
    epsilon: float = 1e-5
    rms: bool = False  # whether the norms are RMS norms

    def get(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.get(self.prefix + name, *shape)

    def on_device(self, tensor: Tensor) -> Tensor:
        """Copy one of the few small tensors that a model keeps outside its layers, as float32."""
        return tensor.to(self.ops.device, torch.float32, copy=True).contiguous()

    def norm(self, name: str, width: int | None = None) -> LayerNorm:
        weight = self.get(f"{name}.weight", width or self.width)
        bias = torch.zeros_like(weight) if self.rms else self.get(f"{name}.bias", len(weight))
        return LayerNorm(weight, bias, self.epsilon, centred=not self.rms)

    def linear(
        self,
        *names: str,
        outputs: int | Sequence[int] | None = None,
        inputs: int | None = None,
        norm: str | None = None,
        gelu: bool = False,
        many_rows: bool = False,
        split: Literal["outputs", "inputs"] | None = None,
        stacked: int = 1,
        quantised: bool = True,
    ) -> Linear:
        """Fuse the named projections, side by side, with the `norm` before and the GELU after them.

        Sizes default to the model's width. `stacked` is the number of projections in each tensor. A layer
        that is not `quantised` is computed in float32 where the others are in int8.

        For tensor parallelism, layers come in pairs. The first is split by its "outputs" (column parallel),
        and the second by its "inputs" (row parallel), after which the ranks' results are summed.
        """
        sizes = outputs if isinstance(outputs, Sequence) else [outputs or self.width] * len(names)
        columns, group = inputs or self.width, self.ops.group
        is_row_parallel = split == "inputs" and group.size > 1
        keep_float32 = self.ops.precision.int8 and not quantised

        def load() -> LinearWeights:
            weights: list[Tensor] = []
            biases: list[Tensor] = []
            for name, rows in zip(names, sizes, strict=True):
                weight = self.get(f"{name}.weight", rows, columns)
                # The ranks' results are summed, so only the first adds the bias.
                has_bias = not name.endswith(self.unbiased) and not (is_row_parallel and group.rank > 0)
                bias = self.get(f"{name}.bias", rows) if has_bias else weight.new_zeros(rows)
                local_rows = group.shard(rows // stacked) if split == "outputs" else slice(None)
                local_columns = group.shard(columns) if is_row_parallel else slice(None)
                weights += (part[local_rows, local_columns] for part in weight.chunk(stacked))
                biases += (part[local_rows] for part in bias.chunk(stacked))
            return LinearWeights(
                torch.cat(weights) if len(weights) > 1 else weights[0].contiguous(),
                torch.cat(biases).float(),
                None if norm is None else self.norm(norm, columns),
                "gelu" if gelu else None,
                keep_float32=keep_float32,
                many_rows=many_rows,
                inner=split == "outputs" or is_row_parallel,
            )

        key = self._key(names, sizes, columns, norm, gelu, many_rows, split, stacked)
        layer = self.ops.linear(load, "" if keep_float32 else key)

        def row_parallel(x: Tensor, residual: Tensor | None = None) -> Tensor:
            total = group.all_reduce(layer(x))
            return total.float() if residual is None else residual + total

        return row_parallel if is_row_parallel else layer

    def convolution(
        self, name: str, outputs: int, inputs: int, *kernel: int, keep_float32: bool = False
    ) -> Linear:
        """A convolution and its GELU, as a linear layer over patches that the caller has unfolded."""

        def load() -> LinearWeights:
            weight = self.get(f"{name}.weight", outputs, inputs, *kernel).movedim(1, -1).flatten(1)
            bias = self.get(f"{name}.bias", outputs)
            return LinearWeights(weight, bias, activation="gelu", keep_float32=keep_float32, many_rows=True)

        return self.ops.linear(load, self._key(name, outputs, inputs, kernel, keep_float32))

    def embedding(self, name: str, rows: int) -> Callable[[Tensor], Tensor]:
        return self.ops.embedding(lambda: self.get(f"{name}.weight", rows, self.width), self._key(name, rows))

    def output(self, full_name: str, vocab_size: int, norm: str) -> Callable[[Tensor], Tensor]:
        """The LM head with the final `norm`. Each rank computes a slice of the vocabulary."""
        group = self.ops.group

        def load() -> LinearWeights:
            weight = self.checkpoint.get(full_name, vocab_size, self.width)
            return LinearWeights(weight[group.shard(vocab_size)], norm=self.norm(norm))

        layer = self.ops.linear(load, self._key(full_name, vocab_size, norm))
        return lambda x: group.gather_columns(layer(x), vocab_size)

    def _key(self, *recipe: object) -> str:
        """A layer's name in the weight cache. Changing its form makes every cached layer stale."""
        return repr((self.prefix, self.width, self.unbiased, self.epsilon, self.rms, *recipe))


class WhisperLayer:
    """Self-attention and feed-forward weights under Whisper's names, which the Qwen encoders use too."""

    def __init__(
        self,
        read: LayerReader,
        name: str,
        inner: int,
        heads: int,
        *,
        many_rows: bool = True,
        quantised_outputs: bool = True,
    ) -> None:
        read.ops.group.local_heads(heads, f"attention heads of {read.prefix}{name}")
        self._ops, self._head_size = read.ops, read.width // heads
        linear = partial(read.linear, many_rows=many_rows)
        projections = (f"{name}.self_attn.{part}_proj" for part in "qkv")
        self.qkv = linear(*projections, norm=f"{name}.self_attn_layer_norm", split="outputs")
        self.out_proj = linear(f"{name}.self_attn.out_proj", split="inputs", quantised=quantised_outputs)
        self.fc1 = linear(
            f"{name}.fc1", outputs=inner, norm=f"{name}.final_layer_norm", gelu=True, split="outputs"
        )
        self.fc2 = linear(f"{name}.fc2", inputs=inner, split="inputs", quantised=quantised_outputs)

    def encode(self, x: Tensor, offsets: Tensor, key_bias: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, 1)
        return self.finish(x, self._ops.attention(q, k, v, offsets, key_bias, self._head_size))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of an encoder's layer, after its attention."""
        x = self.out_proj(attended, x)
        return self.fc2(self.fc1(x), x)


def stem_batches(clips: int, device: torch.device) -> list[slice]:
    """The clips whose features and convolutions are computed together."""
    size = 1 if device == CPU else _GPU_CLIPS_PER_BATCH
    return [slice(first, first + size) for first in range(0, clips, size)]


class WhisperStem:
    """The features, two convolutions and stored positions that turn clips into an encoder's rows."""

    def __init__(self, read: LayerReader, name: str, bins: int, positions: int) -> None:
        self._log_mel = LogMel(bins, read.ops)
        self._window_samples = positions * _ROW_SAMPLES
        self._conv1 = read.convolution(f"{name}conv1", read.width, bins, 3, keep_float32=True)
        self._conv2 = read.convolution(f"{name}conv2", read.width, read.width, 3)
        self._positions = read.embedding(f"{name}embed_positions", positions)
        self._device = read.ops.device

    def __call__(self, clips: Sequence[Audio], rows: Sequence[NDArray[np.int64]]) -> Tensor:
        """The encoder's input at each clip's `rows`, end to end. Each clip's rows begin with row 0."""
        batches = stem_batches(len(clips), self._device)
        return torch.cat([self._convolve(clips[batch], rows[batch]) for batch in batches])

    def _convolve(self, clips: Sequence[Audio], rows: Sequence[NDArray[np.int64]]) -> Tensor:
        """Run both convolutions. The first is computed only at the frames that some kept row reads."""
        mels = self._log_mel.batch([clip.samples for clip in clips], self._window_samples)
        mels = F.pad(mels, (0, 0, 2, 1))
        # Row r reads frames 2r - 1 to 2r + 1. Frame -1 is the second convolution's zero padding.
        positions = np.concatenate(rows)
        frame_zero = np.arange(len(clips)) * mels.shape[1] + 2
        centres = 2 * positions + np.repeat(frame_zero, [len(clip_rows) for clip_rows in rows])
        is_read = np.zeros(len(clips) * mels.shape[1], bool)
        is_read[centres[:, None] + _NEIGHBOURS] = True
        compact_index = is_read.cumsum() - 1

        hidden = self._conv1(_with_neighbours(mels.flatten(0, 1), np.flatnonzero(is_read)))
        hidden.index_fill_(0, indices(compact_index[frame_zero - 1], mels.device), 0)
        stored = self._positions(indices(positions, mels.device))
        return self._conv2(_with_neighbours(hidden, compact_index[centres]), stored)


def _with_neighbours(frames: Tensor, centres: NDArray[np.int64]) -> Tensor:
    """The frames before, at and after each centre, side by side."""
    wanted = indices((centres[:, None] + _NEIGHBOURS).ravel(), frames.device)
    return frames.index_select(0, wanted).view(len(centres), -1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Sines in the first half of each row, and cosines in the second."""
    rates = torch.exp(
        torch.arange(width // 2, dtype=torch.float32) * -(torch.tensor(1e4).log() / (width // 2 - 1))
    )
    angles = positions.float()[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


def without_pauses(layers: Generator[None, None, T]) -> T:
    """Run an encoder that pauses after each layer, and return its result."""
    while True:
        try:
            next(layers)
        except StopIteration as end:
            result: T = end.value
            return result
