"""The CUDA back end: cuBLAS for matrix products, and Triton kernels for the rest.

What passes between two products stays in 16 bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from stapes.ops.backend import HeadNorm, LayerNorm, Linear, LinearWeights, SharedKeys, halved_frames
from stapes.ops.cache import TILE_ROWS, PagedCache, PagedKeys
from stapes.ops.cuda import attention, conformer, rowwise
from stapes.ops.devices import indices, upload
from stapes.ops.pages import PAGE_TOKENS
from stapes.ops.reference import FloatLinear, ReferenceBackend, float_layer

# The fewest rows that a product on tensor cores takes.
_MIN_TILE_ROWS = 16
# cuBLAS has slower kernels for other sizes, such as Whisper's vocabulary.
_ALIGNED_OUTPUTS = 8
# The work of one Triton program: columns of `gated_silu`, and rows of `write_cache`.
_SILU_BLOCK, _CACHE_ROWS = 1024, 32
# The same for the convolutions: rows and columns of `gated_depthwise`, and channels of `halve`.
_DEPTHWISE_ROWS, _DEPTHWISE_COLUMNS, _HALVE_CHANNELS = 16, 128, 64
_RELATIVE_ROWS = 32
# Encoder attention takes its larger blocks only for heads of at most this size. With wider ones, they would
# not fit the 99 KB of shared memory that the smaller GPUs have.
_SMALL_HEAD_BYTES = 128
# For wider heads, paged attention prefetches no page, which saves shared memory.
_MAX_PIPELINED_HEAD_BYTES = 256
_WIDE_NORM_COLUMNS = 2048  # A norm over more columns gets twice the warps.


class CudaBackend(ReferenceBackend):
    """Runs the operations on an NVIDIA GPU. The methods here only size and launch the kernels."""

    name = "cuda"
    # The last offsets, their copy on the device, and the longest sequence. Every layer of a pass reuses them.
    _offsets: tuple[Tensor, Tensor, int] | None = None

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        weights = load()
        if weights.keep_float32:
            return FloatLinear(weights, torch.float32, self.device)
        # Inductor writes a norm of its own, and may fuse it further.
        run = _layer_with_fused_norm if self.float_layer is float_layer else self.float_layer
        build = partial(
            FloatLinear, dtype=self.precision.dtype, device=self.device, run=run, keep_16_bit=True
        )
        outputs = len(weights.weight)
        if weights.bias is not None or outputs % _ALIGNED_OUTPUTS == 0:
            return build(weights)
        padded = build(replace(weights, weight=F.pad(weights.weight, (0, 0, 0, -outputs % _ALIGNED_OUTPUTS))))

        def unpadded(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = padded(x)[:, :outputs]
            return product.contiguous() if residual is None else residual + product

        return unpadded

    def _bounds(self, offsets: Tensor) -> tuple[Tensor, int]:
        """The offsets on the device, and the longest sequence."""
        if self._offsets is None or self._offsets[0] is not offsets:
            self._offsets = offsets, upload(offsets, self.device), int(offsets.diff().max())
        return self._offsets[1:]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        return self.shared_attention(q, k, v, offsets, key_bias, None, head_size)

    def shared_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        key_bias: Tensor | None,
        shared: SharedKeys | None,
        head_size: int,
    ) -> Tensor:
        bounds, longest = self._bounds(offsets)
        extra: tuple[Tensor | int | None, ...] = (None, None, None, None, 0)
        if shared is not None:
            firsts = upload(shared.firsts, self.device)
            extra = (shared.k.contiguous(), shared.v.contiguous(), shared.bias, firsts, len(shared.k))
        out, padded = q.new_empty(q.shape), next_power_of_2(head_size)
        is_small = padded * q.itemsize <= _SMALL_HEAD_BYTES
        rows, keys = (128, 64) if is_small else (64, 32)
        grid = (cdiv(longest, rows), q.shape[1] // head_size, len(offsets) - 1)
        attention.packed_attention[grid](
            *(q, k, v, bounds, key_bias, out, *extra),
            *(x.stride(0) for x in (q, k, v, out)),
            SIZE=head_size,
            PADDED=padded,
            ROWS=rows,
            KEYS=keys,
            num_warps=8 if is_small else 4,
            num_stages=3 if is_small else 2,
            maxnreg=128 if is_small and q.itemsize == 2 else None,  # So that two blocks share a processor.
        )
        return out

    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
        shape, pages = cache.shape, cache.layers[layer]
        rowwise.write_cache[cdiv(len(k), _CACHE_ROWS), shape.heads](
            *(k, v, slots, pages, len(k)),
            *(x.stride(0) for x in (k, v, pages)),
            HEADS=shape.heads,
            SIZE=shape.head_size,
            PADDED=next_power_of_2(shape.head_size),
            ROWS=_CACHE_ROWS,
            PAGE=PAGE_TOKENS,
        )

    def paged_attention(self, q: Tensor, keys: PagedKeys, cache: PagedCache, layer: int) -> Tensor:
        shape, pages, out = cache.shape, cache.layers[layer], q.new_empty(q.shape)
        heads, padded = q.shape[1] // shape.head_size, next_power_of_2(shape.head_size)
        tiles = len(q) if keys.tiles is None else len(keys.tiles) - 1
        if padded * q.itemsize > _MAX_PIPELINED_HEAD_BYTES:
            stages = 1
        elif keys.tiles is None:
            stages = 5  # Looking up a page takes stages too, so holding two pages needs five.
        else:
            stages = 3
        attention.paged_attention[(tiles * heads,)](
            *(q, pages, keys.pages, keys.page_starts, keys.lengths, keys.tiles),
            *(cache.key_bias if keys.biased else None, out),
            *(x.stride(0) for x in (q, pages, out)),
            KEY_HEADS=shape.heads,
            GROUP=heads // shape.heads,
            SIZE=shape.head_size,
            PADDED=padded,
            ROWS=_MIN_TILE_ROWS if keys.tiles is None else TILE_ROWS,
            PAGE=PAGE_TOKENS,
            num_stages=stages,
        )
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), width := x.shape[1] // 2)
        rowwise.gated_silu[len(x), cdiv(width, _SILU_BLOCK)](
            x, out, x.stride(0), WIDTH=width, BLOCK=_SILU_BLOCK
        )
        return out

    def rotate_heads(self, x: Tensor, cos_sin: Tensor, norm: HeadNorm | None) -> Tensor:
        out, heads, half = x.new_empty(x.shape), x.shape[1] // cos_sin.shape[1], cos_sin.shape[1] // 2
        weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.epsilon)
        rowwise.rotate_heads[(len(x),)](
            *(x, cos_sin, weight, out, x.stride(0), epsilon),
            HEADS=heads,
            PADDED_HEADS=next_power_of_2(heads),
            HALF=half,
            PADDED_HALF=next_power_of_2(half),
        )
        return out

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        """Written as a product and a sum, because cuDNN would plan anew for each length."""
        padded = F.pad(x, (0, 0, len(taps) // 2, len(taps) // 2))
        return (padded.unfold(0, len(taps), 1) * taps.T).sum(2)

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
        (bounds, longest), out = self._bounds(offsets), q.new_empty(q.shape)
        # The kernel reads whole rows of the table, in the type of the queries.
        table = q.new_empty(positions.T.shape).copy_(positions.T)
        grid = (cdiv(longest, _RELATIVE_ROWS), q.shape[1] // head_size, len(offsets) - 1)
        attention.relative_attention[grid](
            *(q, k, v, table, position_bias, bounds, out),
            *(x.stride(0) for x in (q, k, v, out)),
            DISTANCES=len(table),
            SIZE=head_size,
            PADDED=next_power_of_2(head_size),
            ROWS=_RELATIVE_ROWS,
            num_stages=2 if q.itemsize == 2 else 1,
        )
        return out

    def gated_depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        (bounds, longest), out = self._bounds(offsets), x.new_empty(len(x), len(bias))
        grid = (cdiv(longest, _DEPTHWISE_ROWS), cdiv(len(bias), _DEPTHWISE_COLUMNS), len(offsets) - 1)
        conformer.gated_depthwise[grid](
            *(x, taps, bias, bounds, out, x.stride(0)),
            WIDTH=len(bias),
            TAPS=len(taps),
            ROWS=_DEPTHWISE_ROWS,
            COLUMNS=_DEPTHWISE_COLUMNS,
        )
        return out

    def halve(self, x: Tensor, frames: Sequence[int], filters: Tensor, *, is_first: bool = False) -> Tensor:
        bins, channels, halved = len(x) // sum(frames), filters.shape[1], halved_frames(frames)
        out = x.new_empty(sum(halved) * (bins // 2), channels, dtype=self.precision.dtype)
        offsets = (indices([0, *accumulate(counts)], self.device) for counts in (frames, halved))
        conformer.halve[max(halved), cdiv(channels, _HALVE_CHANNELS), len(frames)](
            *(x.contiguous(), filters, *offsets, out),
            BINS=bins,
            CHANNELS=channels,
            IS_FIRST=is_first,
            PADDED_BINS=next_power_of_2(bins // 2),
            BLOCK=_HALVE_CHANNELS,
        )
        return out

    def halve_twice(self, features: Tensor, frames: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
        x = self.halve(features.reshape(-1, 1), frames, first, is_first=True)
        return self.halve(x, halved_frames(frames), second)


def _layer_with_fused_norm(x: Tensor, weights: LinearWeights, residual: Tensor | None) -> Tensor:
    if weights.norm is None:
        return float_layer(x, weights, residual)
    normalised = _apply_norm(x.contiguous(), weights.norm, weights.weight.dtype)
    return float_layer(normalised, replace(weights, norm=None), residual)


def _apply_norm(x: Tensor, norm: LayerNorm, dtype: torch.dtype) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=dtype), x.shape[1]
    rowwise.normalise[(len(x),)](
        *(x, norm.weight, norm.bias if norm.centred else None, out, x.stride(0), norm.epsilon),
        WIDTH=width,
        PADDED=next_power_of_2(width),
        num_warps=4 if width <= _WIDE_NORM_COLUMNS else 8,
    )
    return out
