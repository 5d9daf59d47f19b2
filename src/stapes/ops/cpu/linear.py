"""Fused linear layers on the native kernels, with oneDNN's int8 product where that is faster."""

import time
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stapes._native import Kernels
from stapes.ops.backend import Activation, Linear, LinearWeights
from stapes.ops.devices import CPU
from stapes.ops.memory import Arena
from stapes.ops.quantize import balance, padded_columns
from stapes.ops.reference import apply_norm
from stapes.ops.torch_compat import int8_matmul

# oneDNN is fastest on about this many rows, and several times slower on thousands.
_ONEDNN_ROWS = 512
# oneDNN compiles anew for each row count, so it is used only if it takes at most this share of our time.
_ONEDNN_MAX_TIME_RATIO = 0.85
_TIMING_RUNS = 4  # The fastest one counts.


def float_panels(weight: Tensor, panel: int) -> Tensor:
    """A view of [outputs, inputs] as the float kernels read it: [panels, inputs, panel]."""
    return F.pad(weight, (0, 0, 0, -len(weight) % panel)).reshape(-1, panel, weight.shape[1]).transpose(1, 2)


class NativeFloatLinear:
    """An unquantised layer. Its weights are kept in `dtype`, and widened to float32 as they are read."""

    def __init__(
        self, kernels: Kernels, weights: LinearWeights, arena: Arena, dtype: torch.dtype = torch.float32
    ) -> None:
        self._kernels = kernels
        self._outputs = len(weights.weight)
        panels = float_panels(weights.weight.to(dtype), kernels.float_panel)
        self._packed = arena.take(panels.nbytes).view(dtype)
        self._packed.view(panels.shape).copy_(panels)
        self._bias = None if weights.bias is None else weights.bias.to(dtype).float()
        self._norm, self._activation = (
            None if weights.norm is None else weights.norm.on(CPU),
            weights.activation,
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape[0], self._outputs)
        self._kernels.float_linear(
            apply_norm(x, self._norm), self._packed, (self._bias, self._activation, residual), out
        )
        return out


@dataclass(frozen=True)
class Int8Weights:
    """A layer with its norm folded in, balanced, rotated and rounded.

    The field names are part of the weight cache's format.
    """

    values: Tensor  # [outputs, padded inputs]
    scales: Tensor
    activation_scale: Tensor
    bias: Tensor | None
    epsilon: float | None  # of the norm, if there is one
    centred: bool
    activation: Activation | None
    many_rows: bool
    is_packed: bool = False  # whether `values` are in the kernels' own order, padded to whole panels


def round_to_int8(kernels: Kernels, weights: LinearWeights) -> Int8Weights:
    """Quantise a layer by the scheme in ops/quantize.py."""
    (outputs, inputs), norm = weights.weight.shape, weights.norm
    weights = replace(weights, weight=weights.weight.float())
    factors = balance(weights)
    values = torch.empty(outputs, padded_columns(inputs), dtype=torch.int8)
    scales = torch.empty(outputs, dtype=torch.float32)
    kernels.quantize_weight(weights.weight, factors.weight_scale, values, scales)
    return Int8Weights(
        values,
        scales,
        factors.activation_scale,
        factors.bias,
        norm.epsilon if norm else None,
        norm is not None and norm.centred,
        weights.activation,
        weights.many_rows,
    )


def pack(kernels: Kernels, weights: Int8Weights, arena: Arena | None = None) -> Int8Weights:
    """Put a layer's values into the order in which the kernels read them."""
    outputs, inputs = weights.values.shape
    size = (outputs + -outputs % kernels.int8_panel) * inputs
    packed = arena.take(size) if arena else torch.empty(size, dtype=torch.int8)
    kernels.pack_int8(weights.values, packed)
    return replace(weights, values=packed.view(-1, inputs), is_packed=True)


def _unpack(kernels: Kernels, packed: Tensor) -> Tensor:
    """The reverse of `pack`. A panel is [columns / 4, rows, 4], and some kernels flip the top bits."""
    panel, inputs = kernels.int8_panel, packed.shape[1]
    packed_zeros = torch.empty(panel * inputs, dtype=torch.int8)
    kernels.pack_int8(torch.zeros(1, inputs, dtype=torch.int8), packed_zeros)
    return packed.view(-1, inputs // 4, panel, 4).transpose(1, 2).reshape(-1, inputs) ^ packed_zeros[0]


class NativeInt8Linear:
    """An int8 layer, on our kernels or on oneDNN.

    Integer sums are exact, so both give the same bits and the choice never changes a token.
    """

    def __init__(
        self,
        kernels: Kernels,
        weights: Int8Weights,
        onednn_selector: "OneDnnSelector | None" = None,
    ) -> None:
        assert weights.is_packed
        self._kernels = kernels
        self._outputs, inputs = len(weights.scales), len(weights.activation_scale)
        self._prologue = (weights.epsilon, weights.activation_scale, weights.centred)
        self._scales, self._bias, self._activation = weights.scales, weights.bias, weights.activation
        self._packed = weights.values.flatten()
        self.uses_onednn = False
        if onednn_selector is not None and weights.many_rows:
            self._unpacked = _unpack(kernels, weights.values)[: self._outputs]
            self.uses_onednn = onednn_selector.prefers_onednn(
                self._with_onednn, self._with_kernels, self._outputs, inputs
            )
            if self.uses_onednn:
                del self._packed
            else:
                del self._unpacked

    def move_to(self, arena: Arena) -> None:
        self._packed = arena.take(len(self._packed)).copy_(self._packed)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._with_onednn(x, residual) if self.uses_onednn else self._with_kernels(x, residual)

    def _with_kernels(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape[0], self._outputs)
        epilogue = (self._bias, self._activation, residual)
        self._kernels.int8_linear(x, self._prologue, self._packed, self._scales, epilogue, out)
        return out

    def _with_onednn(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        values = torch.empty(len(x), self._unpacked.shape[1], dtype=torch.int8)
        scales, out = x.new_empty(len(x)), x.new_empty(len(x), self._outputs)
        self._kernels.quantize_rows(x, self._prologue, values, scales)
        blocks = max(1, round(len(x) / _ONEDNN_ROWS))
        for block in range(blocks):
            rows = slice(len(x) * block // blocks, len(x) * (block + 1) // blocks)
            sums = int8_matmul(values[rows], self._unpacked.T)
            epilogue = (self._bias, self._activation, None if residual is None else residual[rows])
            self._kernels.dequantize(sums, scales[rows], self._scales, epilogue, out[rows])
        return out


class OneDnnSelector:
    """Decides between oneDNN and our kernels, by timing both once for each shape of weight."""

    def __init__(self) -> None:
        self._results: dict[tuple[int, int], bool] = {}

    def prefers_onednn(self, onednn: Linear, kernels: Linear, outputs: int, inputs: int) -> bool:
        if (outputs, inputs) not in self._results:
            x = torch.randn(_ONEDNN_ROWS, inputs, generator=torch.Generator().manual_seed(0)).float()
            # Some of oneDNN's code paths saturate, so its result is checked too.
            exact = torch.equal(onednn(x), kernels(x))
            times = [(_seconds(onednn, x), _seconds(kernels, x)) for _ in range(_TIMING_RUNS)]
            onednn_seconds, kernel_seconds = map(min, zip(*times, strict=True))
            self._results[outputs, inputs] = (
                exact and onednn_seconds < _ONEDNN_MAX_TIME_RATIO * kernel_seconds
            )
        return self._results[outputs, inputs]


def _seconds(layer: Linear, x: Tensor) -> float:
    start = time.perf_counter()
    layer(x)
    return time.perf_counter() - start
