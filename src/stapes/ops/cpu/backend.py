"""The CPU back end, which runs the native kernels in csrc/."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stapes._native import Kernels
from stapes.ops.backend import (
    Convolution,
    HeadNorm,
    Linear,
    LinearWeights,
    Lstm,
    Precision,
    Result,
    SharedKeys,
    halved_frames,
)
from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.cpu.linear import (
    NativeFloatLinear,
    NativeInt8Linear,
    OneDnnSelector,
    float_panels,
    pack,
    round_to_int8,
)
from stapes.ops.cpu.replay import Replayer
from stapes.ops.cpu.weight_cache import WeightCache
from stapes.ops.devices import CPU, has_matrix_units
from stapes.ops.group import SINGLE_RANK, Group
from stapes.ops.memory import Arena
from stapes.ops.reference import FloatLayer, FloatLinear, ReferenceBackend, float_layer

# A larger table, such as that of the tokens, stays in the weight cache, and only its rows are read.
_MIN_STORED_TABLE_BYTES = 16 << 20
# A decoding step reads weights a sixth faster from huge pages than from a mapped file. Copying them there
# would delay the start, so it begins after so many steps, with a few layers in each.
_STEPS_BEFORE_MOVING, _LAYERS_PER_STEP = 8, 4


class CpuBackend(ReferenceBackend):
    """Runs the operations on the native kernels of one instruction set."""

    name = "cpu"

    def __init__(
        self,
        precision: Precision,
        kernels: Kernels,
        group: Group = SINGLE_RANK,
        float_layer: FloatLayer = float_layer,
        *,
        try_onednn: bool = False,
        cache: WeightCache | None = None,
    ) -> None:
        super().__init__(precision, CPU, group, float_layer)
        self.isa = kernels.name
        self._kernels = kernels
        self._arena = Arena()
        self._onednn = OneDnnSelector() if try_onednn else None
        self._cache = cache
        self._steps = 0
        self._mapped: list[NativeInt8Linear] = []  # the decoder's layers that are still read from their files
        # Attention need be no finer than the layers around it.
        self._attention_bits = 8 if precision.int8 else 8 * precision.dtype.itemsize
        # Unquantised layers and the ranks' sums read their inputs in PyTorch, and a tracer times each call.
        can_replay = precision.int8 and group.size == 1 and isinstance(kernels, Kernels)
        self._replayer = Replayer() if can_replay else None

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        cache = self._cache if key and self.precision.int8 else None
        quantized = cache.load(key) if cache else None
        if quantized is None:
            weights = load()
            if weights.keep_float32 or not self.precision.int8:
                return self._float_linear(weights)
            quantized = round_to_int8(self._kernels, weights)
        if not quantized.is_packed:
            # An arena never lets go of memory, so it takes only the weights that are sure to stay there.
            may_go = cache or (self._onednn and quantized.many_rows)
            quantized = pack(self._kernels, quantized, None if may_go else self._arena)
            if cache and cache.store(key, quantized):
                quantized = cache.load(key) or quantized
        layer = NativeInt8Linear(self._kernels, quantized, self._onednn)
        if cache and not quantized.many_rows:
            self._mapped.append(layer)
        return layer

    def embedding(self, load: Callable[[], Tensor], key: str = "") -> Callable[[Tensor], Tensor]:
        if not (self._cache and key and self.precision.int8):
            return super().embedding(load)
        dtype, key = self.precision.dtype, f"{key} {self.precision.dtype}"
        if stored := self._cache.open_table(key):
            return stored
        table = load().to(dtype, copy=True).contiguous()
        if table.nbytes >= _MIN_STORED_TABLE_BYTES and self._cache.store_tensors(key, {"values": table}):
            stored = self._cache.open_table(key)
        return stored or super().embedding(lambda: table)

    def _float_linear(self, weights: LinearWeights) -> Linear:
        if weights.keep_float32:
            return NativeFloatLinear(self._kernels, weights, self._arena)
        dtype = self.precision.dtype
        # PyTorch's products are as fast as ours on many rows, and several times slower on the few rows of a
        # decoding step, unless the CPU has AMX. A compiled layer is PyTorch's too.
        if weights.many_rows or has_matrix_units(dtype) or self.float_layer is not float_layer:
            return FloatLinear(weights, dtype, CPU, self.float_layer)
        return NativeFloatLinear(self._kernels, weights, self._arena, dtype)

    def convolution(self, weight: Tensor, bias: Tensor, *, relu: bool) -> Convolution:
        packed = float_panels(weight.flatten(1), self._kernels.convolution_panel).contiguous().view(-1)

        def convolve(x: Tensor, sources: Tensor, residual: Tensor | None = None) -> Tensor:
            out = x.new_empty(len(sources), len(bias))
            self._kernels.convolution(x, sources, packed, bias, relu, residual, out)
            return out

        return convolve

    def bidirectional_lstm(self, from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> Lstm:
        gates = FloatLinear(LinearWeights(from_input.flatten(0, 1), bias.flatten()), torch.float32)
        packed = torch.cat(
            [float_panels(weight, self._kernels.float_panel) for weight in from_hidden]
        ).flatten()

        def run(x: Tensor, steps: int) -> Tensor:
            out = x.new_empty(len(x), 2 * from_hidden.shape[2])
            self._kernels.bidirectional_lstm(gates(x), packed, steps, out)
            return out

        return run

    def constants(self, compute: Callable[[], dict[str, Tensor]], key: str) -> dict[str, Tensor]:
        key = f"{key} {self.precision}"
        found = self._cache.load_tensors(key) if self._cache else None
        # Computing them takes all the ranks.
        if all(self.group.all_gather_objects(found is not None)) and found is not None:
            return found
        tensors = compute()
        if self._cache:
            self._cache.store_tensors(key, tensors)
        return tensors

    def decode(
        self, layers: Callable[..., Result], x: Tensor, cache: PagedCache, *inputs: Tensor | PagedKeys
    ) -> Result:
        self._steps += 1
        if self._steps > _STEPS_BEFORE_MOVING:
            for _ in range(min(_LAYERS_PER_STEP, len(self._mapped))):
                self._mapped.pop().move_to(self._arena)
        # A recording would go on reading a layer's old weights.
        if len(x) == 1 and self._replayer and not self._mapped:
            return self._replayer(layers, x, cache, inputs)
        return layers(x, cache, *inputs)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        out = q.new_empty(q.shape)
        self._kernels.attention(q, k, v, offsets, key_bias, None, head_size, self._attention_bits, out)
        return out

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
        out, parts = q.new_empty(q.shape), (shared.k, shared.v, shared.bias, shared.firsts)
        self._kernels.attention(q, k, v, offsets, key_bias, parts, head_size, self._attention_bits, out)
        return out

    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
        self._kernels.write_cache(k, v, slots, cache.layers[layer])

    def paged_attention(self, q: Tensor, keys: PagedKeys, cache: PagedCache, layer: int) -> Tensor:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        bias = cache.key_bias if keys.biased else None
        self._kernels.paged_attention(
            q, cache.layers[layer], keys.pages, keys.page_starts, keys.lengths, bias, out
        )
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // 2)
        self._kernels.gated_silu(x, out)
        return out

    def rotate_heads(self, x: Tensor, cos_sin: Tensor, norm: HeadNorm | None) -> Tensor:
        out = x.new_empty(x.shape)
        weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.epsilon)
        self._kernels.rotate_heads(x, cos_sin, weight, epsilon, out)
        return out

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self._kernels.depthwise(x, taps, out)
        return out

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
        out = q.new_empty(q.shape)
        self._kernels.relative_attention(q, k, v, positions, position_bias, offsets, head_size, out)
        return out

    def gated_depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(bias))
        self._kernels.gated_depthwise(x, taps, bias, offsets, out)
        return out

    def halve(self, x: Tensor, frames: Sequence[int], filters: Tensor) -> Tensor:
        bins = len(x) // sum(frames)
        sizes = [count * (bins // 2) for count in halved_frames(frames)]
        out = x.new_empty(sum(sizes), x.shape[1])
        for clip, result in zip(x.split([count * bins for count in frames]), out.split(sizes), strict=True):
            self._kernels.halve(clip, bins, filters, result)
        return out

    def halve_twice(self, features: Tensor, frames: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
        sizes = [count * (features.shape[1] // 4) for count in halved_frames(halved_frames(frames))]
        out = features.new_empty(sum(sizes), first.shape[1])
        for clip, result in zip(features.split([*frames]), out.split(sizes), strict=True):
            self._kernels.halve_twice(clip, first, second, result)
        return out

    def lstm_cell(self, gates: Tensor, cell: Tensor) -> Tensor:
        out = cell.new_empty(len(cell), 2 * cell.shape[1])
        self._kernels.lstm_cell(gates, cell, out)
        return out
