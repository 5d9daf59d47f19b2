"""Launching the Triton kernels. Products are cuBLAS's, and what lies between two of them stays in 16 bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from stapes.ops.backend import HeadNorm, LayerNorm, Linear, LinearWeights
from stapes.ops.cache import TILE_ROWS, PagedCache, PagedKeys
from stapes.ops.cuda import attention, rowwise
from stapes.ops.devices import upload
from stapes.ops.pages import PAGE_TOKENS
from stapes.ops.reference import FloatLinear, ReferenceBackend, float_layer

# The fewest rows that a product on tensor cores takes.
_NARROWEST_TILE = 16
# cuBLAS has slower kernels for other sizes, such as Whisper's vocabulary.
_ALIGNED_OUTPUTS = 8
_SILU_BLOCK, _CACHE_ROWS = 1024, 32


class CudaBackend(ReferenceBackend):
    name = "cuda"
    _offsets: tuple[Tensor, Tensor, int] | None = None  # the last ones, the same on the device, their widest

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        weights = load()
        if weights.keep_float32:
            return FloatLinear(weights, torch.float32, self.device)
        # Inductor writes a norm of its own, and may fuse it further.
        run = _layer if self.float_layer is float_layer else self.float_layer
        build = partial(
            FloatLinear, dtype=self.precision.dtype, device=self.device, run=run, may_stay_narrow=True
        )
        outputs = len(weights.weight)
        if weights.bias is not None or not outputs % _ALIGNED_OUTPUTS:
            return build(weights)
        padded = build(replace(weights, weight=F.pad(weights.weight, (0, 0, 0, -outputs % _ALIGNED_OUTPUTS))))

        def cut(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = padded(x)[:, :outputs]
            return product.contiguous() if residual is None else residual + product

        return cut

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_bias: Tensor | None, head_size: int
    ) -> Tensor:
        if self._offsets is None or self._offsets[0] is not offsets:
            self._offsets = offsets, upload(offsets, self.device), int(offsets.diff().max())
        _, bounds, longest = self._offsets
        out, padded = q.new_empty(q.shape), next_power_of_2(head_size)
        # Larger blocks would not fit the 99 KB of shared memory that the smaller GPUs have.
        is_small = padded * q.itemsize <= 128
        rows, keys = (128, 64) if is_small else (64, 32)
        grid = (cdiv(longest, rows), q.shape[1] // head_size, len(offsets) - 1)
        attention.packed_attention[grid](
            *(q, k, v, bounds, key_bias, out),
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
        attention.paged_attention[(tiles * heads,)](
            *(q, pages, keys.pages, keys.page_starts, keys.lengths, keys.tiles),
            *(cache.key_bias if keys.biased else None, out),
            *(x.stride(0) for x in (q, pages, out)),
            KEY_HEADS=shape.heads,
            GROUP=heads // shape.heads,
            SIZE=shape.head_size,
            PADDED=padded,
            ROWS=_NARROWEST_TILE if keys.tiles is None else TILE_ROWS,
            PAGE=PAGE_TOKENS,
            # Looking up the page takes stages too, so it needs five to hold two pages.
            num_stages=1 if padded * q.itemsize > 256 else 5 if keys.tiles is None else 3,
        )
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), width := x.shape[1] // 2)
        rowwise.gated_silu[len(x), cdiv(width, _SILU_BLOCK)](
            x, out, x.stride(0), WIDTH=width, BLOCK=_SILU_BLOCK
        )
        return out

    def rotate_heads(self, x: Tensor, turns: Tensor, norm: HeadNorm | None) -> Tensor:
        out, heads, half = x.new_empty(x.shape), x.shape[1] // turns.shape[1], turns.shape[1] // 2
        rowwise.rotate_heads[(len(x),)](
            *(x, turns, norm and norm.weight, out, x.stride(0), norm.epsilon if norm else 0.0),
            HEADS=heads,
            PADDED_HEADS=next_power_of_2(heads),
            HALF=half,
            PADDED_HALF=next_power_of_2(half),
        )
        return out

    def depthwise(self, x: Tensor, taps: Tensor) -> Tensor:
        """cuDNN would plan anew for each length."""
        padded = F.pad(x, (0, 0, len(taps) // 2, len(taps) // 2))
        return (padded.unfold(0, len(taps), 1) * taps.T).sum(2)


def _layer(x: Tensor, weights: LinearWeights, residual: Tensor | None) -> Tensor:
    if weights.norm is None:
        return float_layer(x, weights, residual)
    normalised = _normalised(x.contiguous(), weights.norm, weights.weight.dtype)
    return float_layer(normalised, replace(weights, norm=None), residual)


def _normalised(x: Tensor, norm: LayerNorm, dtype: torch.dtype) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=dtype), x.shape[1]
    rowwise.normalise[(len(x),)](
        *(x, norm.weight, norm.bias if norm.centred else None, out, x.stride(0), norm.epsilon),
        WIDTH=width,
        PADDED=next_power_of_2(width),
        num_warps=4 if width <= 2048 else 8,
    )
    return out
