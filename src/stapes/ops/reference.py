"""Every operation in plain PyTorch: the reference for the kernels' tests, and the fallback without them."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.ops import quantize
from stapes.ops.backend import (
    Convolution,
    HeadNorm,
    LayerNorm,
    Linear,
    LinearWeights,
    Lstm,
    Precision,
    Result,
    SharedKeys,
    halved_frames,
)
from stapes.ops.cache import KEYS, VALUES, PagedCache, PagedKeys
from stapes.ops.devices import CPU, has_arithmetic, indices
from stapes.ops.group import SINGLE_RANK, Group
from stapes.ops.pages import PAGE_TOKENS, pages_for

FloatLayer = Callable[[Tensor, LinearWeights, Tensor | None], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "silu": F.silu, "relu": F.relu}


def apply_norm(x: Tensor, norm: LayerNorm | None) -> Tensor:
    """Apply a layer norm, an RMS norm, or none."""
    if norm is None:
        return x
    if norm.centred:
        return F.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.epsilon)
    return F.rms_norm(x, [x.shape[1]], norm.weight, norm.epsilon)


def float_layer(x: Tensor, weights: LinearWeights, residual: Tensor | None) -> Tensor:
    """Run one unquantised fused layer. This is the function that `torch.compile` is given."""
    product = F.linear(apply_norm(x, weights.norm).to(weights.weight.dtype), weights.weight, weights.bias)
    if weights.activation:
        product = _ACTIVATIONS[weights.activation](product if weights.inner else product.float())
    if residual is not None:
        return residual + product
    return product if weights.inner else product.float()


class FloatLinear:
    """A layer in PyTorch's products, with its weights rounded to `dtype`.

    It computes in float32 if the device has no arithmetic for `dtype`. With `keep_16_bit`, an `inner` layer's
    output is not widened to float32.
    """

    def __init__(
        self,
        weights: LinearWeights,
        dtype: torch.dtype,
        device: torch.device = CPU,
        run: FloatLayer = float_layer,
        *,
        keep_16_bit: bool = False,
    ) -> None:
        arithmetic = dtype if has_arithmetic(dtype, device) else torch.float32

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True).to(arithmetic).contiguous()

        norm = None if weights.norm is None else weights.norm.on(device)
        bias = None if weights.bias is None else placed(weights.bias)
        self._weights = LinearWeights(
            placed(weights.weight), bias, norm, weights.activation, inner=weights.inner and keep_16_bit
        )
        self._run = run

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(x, self._weights, residual)


class Int8Linear:
    """An int8 layer in plain PyTorch, against which the native one is tested."""

    def __init__(self, weights: LinearWeights) -> None:
        self._balance = quantize.balance(weights)
        self._weight, self._scales = quantize.quantize_weight(weights.weight * self._balance.weight_scale)
        self._norm = weights.norm
        self._activation = weights.activation

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._norm is not None:
            normalise = F.layer_norm if self._norm.centred else F.rms_norm
            x = normalise(x, [x.shape[1]], eps=self._norm.epsilon)
        values, scales = quantize.quantize_rows(x * self._balance.activation_scale)
        # Exact: the quantiser's limits keep every sum under 2^24 for up to 16,384 columns.
        product = (values.float() @ self._weight.float().T) * (scales[:, None] * self._scales)
        if self._balance.bias is not None:
            product += self._balance.bias
        result = _ACTIVATIONS[self._activation](product) if self._activation else product
        return result if residual is None else result.add_(residual)


def _grouped_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """q is [rows, heads * size]; k and v are [key heads, positions, size]."""
    queries = q.unflatten(1, (-1, k.shape[2])).transpose(0, 1)
    result = F.scaled_dot_product_attention(queries[None], k[None], v[None], bias, enable_gqa=True)
    return result[0].transpose(0, 1).flatten(1)


def _halve(clip: Tensor, filters: Tensor) -> Tensor:
    """Written as products and sums, because cuDNN would plan anew for each length."""
    (frames, bins, _), padded, result = clip.shape, F.pad(clip, (0, 0, 1, 1, 1, 1)), filters[-1]
    for tap, weights in enumerate(filters[:-1]):
        down, across = divmod(tap, 3)
        result = result.addcmul(padded[down : down + frames : 2, across : across + bins : 2], weights)
    return result.flatten(0, 1)


class ReferenceBackend:
    """The `Backend` for any device. The other back ends extend it, and override what they do faster."""

    name = "reference"
    isa: str | None = None

    def __init__(
        self,
        precision: Precision,
        device: torch.device = CPU,
        group: Group = SINGLE_RANK,
        float_layer: FloatLayer = float_layer,
    ) -> None:
        self.precision = precision
        self.device = device
        self.group = group
        self.float_layer = float_layer

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        weights = load()
        if weights.keep_float32:
            return FloatLinear(weights, torch.float32, self.device)
        if self.precision.int8:
            return Int8Linear(weights)
        return FloatLinear(weights, self.precision.dtype, self.device, self.float_layer)

    def embedding(self, load: Callable[[], Tensor], key: str = "") -> Callable[[Tensor], Tensor]:
        table = load().to(self.device, self.precision.dtype, copy=True)
        return lambda indices: table.index_select(0, indices).float()

    def convolution(self, weight: Tensor, bias: Tensor, *, relu: bool) -> Convolution:
        product = FloatLinear(LinearWeights(weight.flatten(1), bias), torch.float32, self.device)

        def convolve(x: Tensor, sources: Tensor, residual: Tensor | None = None) -> Tensor:
            result = product(F.pad(x, (0, 0, 0, 1))[sources.clamp(-1, len(x))].flatten(1), residual)
            return result.relu_() if relu else result

        return convolve

    def bidirectional_lstm(self, from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> Lstm:
        layer = torch.nn.LSTM(
            from_input.shape[2],
            from_hidden.shape[2],
            batch_first=True,
            bidirectional=True,
            dtype=torch.float32,
        )
        parts = {"weight_ih": from_input, "weight_hh": from_hidden, "bias_ih": bias, "bias_hh": 0 * bias}
        layer.load_state_dict(
            {
                f"{name}_l0{suffix}": tensor
                for name, pair in parts.items()
                for suffix, tensor in zip(("", "_reverse"), pair, strict=True)
            }
        )
        layer.requires_grad_(False).to(self.device)
        return lambda x, steps: layer(x.unflatten(0, (-1, steps)))[0].flatten(0, 1)

    def constants(self, compute: Callable[[], dict[str, Tensor]], key: str) -> dict[str, Tensor]:
        return compute()

    def decode(
        self, layers: Callable[..., Result], x: Tensor, cache: PagedCache, *inputs: Tensor | PagedKeys
    ) -> Result:
        return layers(x, cache, *inputs)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        k, v = (x.unflatten(1, (-1, head_size)).transpose(0, 1) for x in (k, v))
        spans = [slice(start, stop) for start, stop in pairwise(offsets.tolist())]
        return torch.cat(
            [
                _grouped_attention(q[s], k[:, s], v[:, s], None if key_bias is None else key_bias[None, s])
                for s in spans
            ]
        )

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
        # Each sequence gets a copy of its shared rows. Their queries are any row's, and are thrown away.
        own, end = len(q), len(q) + len(shared.k)
        sequences = [
            np.r_[start:stop, own + first : end]
            for (start, stop), first in zip(pairwise(offsets.tolist()), shared.firsts.tolist(), strict=True)
        ]
        order = np.concatenate(sequences)
        rows = indices(order, q.device)
        k, v, bias = (
            torch.cat(pair).index_select(0, rows)
            for pair in ((k, shared.k), (v, shared.v), (key_bias, shared.bias))
        )
        bounds = indices(np.cumsum([0, *map(len, sequences)]), CPU)
        result = self.attention(q.index_select(0, rows.clamp(max=own - 1)), k, v, bounds, bias, head_size)
        return result.index_select(0, indices(np.flatnonzero(order < own), q.device))

    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
        for part, rows in ((KEYS, k), (VALUES, v)):
            cache.write(layer, part, slots, rows.unflatten(1, (cache.shape.heads, -1)))

    def paged_attention(self, q: Tensor, keys: PagedKeys, cache: PagedCache, layer: int) -> Tensor:
        results, row = [], 0
        for first_page, run in groupby(keys.page_starts.tolist()):
            rows = slice(row, row + len(list(run)))
            row = rows.stop
            lengths = keys.lengths[rows]
            longest = int(lengths.max())
            pages = keys.pages[first_page : first_page + pages_for(longest)]
            k, v = (
                cache.read(layer, part, pages).transpose(0, 1).flatten(1, 2)[:, :longest].float()
                for part in (KEYS, VALUES)
            )
            bias = torch.where(torch.arange(longest, device=q.device) < lengths[:, None], 0.0, -torch.inf)
            if keys.biased:
                bias += cache.key_bias.view(-1, PAGE_TOKENS)[pages].flatten()[:longest]
            results.append(_grouped_attention(q[rows], k, v, bias))
        return torch.cat(results)

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, 1)
        return F.silu(gate) * up

    def rotate_heads(self, x: Tensor, cos_sin: Tensor, norm: HeadNorm | None) -> Tensor:
        heads = x.unflatten(1, (-1, cos_sin.shape[1]))
        if norm is not None:
            heads = F.rms_norm(heads, [cos_sin.shape[1]], norm.weight, norm.epsilon)
        (low, high), (cosine, sine) = heads.chunk(2, 2), cos_sin[:, None].chunk(2, 2)
        return torch.cat([low * cosine - high * sine, high * cosine + low * sine], 2).flatten(1)

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        return F.conv1d(x.T, taps.T[:, None], padding=len(taps) // 2, groups=x.shape[1]).T.contiguous()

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
        moved, k, v = (x.unflatten(1, (-1, head_size)).transpose(0, 1) for x in (q + position_bias, k, v))
        table, middle = positions.unflatten(0, (-1, head_size)), positions.shape[1] // 2
        results = []
        for start, stop in pairwise(offsets.tolist()):
            length, rows = stop - start, slice(start, stop)
            by_distance = moved[:, rows] @ table[:, :, middle - length + 1 : middle + length]
            steps = torch.arange(length, device=q.device)
            columns = (steps - steps[:, None] + length - 1).expand(len(table), -1, -1)
            bias = by_distance.gather(2, columns) * head_size**-0.5
            results.append(_grouped_attention(q[rows], k[:, rows], v[:, rows], bias[None]))
        return torch.cat(results)

    def gated_depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        sequences = F.glu(x).split(offsets.diff().tolist())
        return F.silu(torch.cat([self.depthwise(sequence, taps) for sequence in sequences]) + bias)

    def halve(self, x: Tensor, frames: Sequence[int], filters: Tensor) -> Tensor:
        return torch.cat(
            [_halve(clip, filters) for clip in x.unflatten(0, (sum(frames), -1)).split([*frames])]
        )

    def halve_twice(self, features: Tensor, frames: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
        return self.halve(
            self.halve(features.reshape(-1, 1), frames, first).relu_(), halved_frames(frames), second
        )

    def lstm_cell(self, gates: Tensor, cell: Tensor) -> Tensor:
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], 1)


class TransientBackend(ReferenceBackend):
    """Reads each layer's weights when it runs and drops them after, so it needs memory for one layer."""

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        build = super().linear
        return lambda x, residual=None: build(load)(x, residual)

    def embedding(self, load: Callable[[], Tensor], key: str = "") -> Callable[[Tensor], Tensor]:
        return lambda indices: load()[indices.cpu()].to(self.device, self.precision.dtype).float()
