"""The paged KV cache: one pool of keys and values, for self-attention and cross-attention alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from stapes.ops.devices import CPU
from stapes.ops.memory import fault_in_soon, reserve_bytes
from stapes.ops.pages import PAGE_TOKENS

# The most query rows that one block of the GPU's paged attention kernel computes.
TILE_ROWS = 64
# The two parts of a page.
KEYS, VALUES = 0, 1
_MIN_PEAK = 1e-15  # so that a head of zeros has a scale to divide by


@dataclass(frozen=True)
class CacheShape:
    """What a model stores in the KV cache for each position, on one rank."""

    layers: int
    heads: int
    head_size: int
    query_width: int = 0  # values per position of the cross-attention queries, which word times need

    def page_bytes(self, dtype: torch.dtype) -> int:
        scale_bytes = torch.float32.itemsize if dtype == torch.int8 else 0
        return self.layers * 2 * self.heads * PAGE_TOKENS * (self.head_size * dtype.itemsize + scale_bytes)

    @property
    def extra_page_bytes(self) -> int:
        """The bytes that each page needs outside the pool, for its key bias and its stored queries."""
        return PAGE_TOKENS * (1 + self.query_width) * torch.float32.itemsize


class PagedCache:
    """The pool of pages. A page holds all layers of PAGE_TOKENS positions in one stretch of memory.

    `layers[i]` is [pages, (keys, values), heads, block]. A block of keys is [head_size, PAGE_TOKENS], and one
    of values [PAGE_TOKENS, head_size]. In int8, a block ends with a float32 scale for each of its positions.
    """

    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype, device: torch.device = CPU) -> None:
        self.shape, self.device, self.pages = shape, device, pages
        size = pages * shape.page_bytes(dtype)
        storage = reserve_bytes(size) if device == CPU else torch.empty(size, dtype=torch.int8, device=device)
        self._pages = storage.view(dtype).view(pages, shape.layers, 2, shape.heads, -1)
        self.layers = self._pages.unbind(1)
        self.key_bias = torch.zeros(pages * PAGE_TOKENS, dtype=torch.float32, device=device)
        # Left empty, so that pages that hold only audio never touch their part of it.
        self.queries = self.key_bias.new_empty(pages * PAGE_TOKENS, shape.query_width)

    def write(self, layer: int, part: int, slots: Tensor, rows: Tensor) -> None:
        """Store [rows, heads, head_size] as `KEYS` or `VALUES`, in plain PyTorch."""
        pages, places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        stored, scales = self._unpack(self.layers[layer][:, part], part)
        if scales is not None:
            steps = rows.abs().amax(2).clamp(min=_MIN_PEAK) / torch.iinfo(torch.int8).max
            scales[pages, :, places] = steps
            rows = (rows * steps.reciprocal()[:, :, None]).round()
        stored[pages, :, places] = rows.to(stored.dtype)

    def read(self, layer: int, part: int, pages: Tensor, heads: slice = slice(None)) -> Tensor:
        """The `KEYS` or `VALUES` on some pages, as floats of [pages, heads, PAGE_TOKENS, head_size]."""
        stored, scales = self._unpack(self.layers[layer][:, part, heads].index_select(0, pages), part)
        return stored if scales is None else stored * scales[..., None]

    def _unpack(self, blocks: Tensor, part: int) -> tuple[Tensor, Tensor | None]:
        """Views of the positions in [pages, heads, block], and of their scales if they have any."""
        size = self.shape.head_size
        stored, scales = blocks[..., : PAGE_TOKENS * size], blocks[..., PAGE_TOKENS * size :]
        if part == KEYS:
            stored = stored.unflatten(2, (size, PAGE_TOKENS)).transpose(2, 3)
        else:
            stored = stored.unflatten(2, (PAGE_TOKENS, size))
        return stored, scales.view(torch.float32) if blocks.dtype == torch.int8 else None

    def touch(self, max_bytes: int) -> None:
        """Fault in the first pages, so that no request pays for that."""
        fault_in_soon(self._pages[: max_bytes // self._pages[0].nbytes])

    def copy_page(self, source: int, target: int) -> None:
        """Copy a self-attention page. The key bias is not copied, since only audio pages have one."""
        self._pages[target] = self._pages[source]
        queries = self.queries.unflatten(0, (-1, PAGE_TOKENS))
        queries[target] = queries[source]


@dataclass(frozen=True)
class PagedKeys:
    """The page tables of a batch, which vLLM calls block tables.

    Query row i attends to the first lengths[i] positions on the pages from pages[page_starts[i]] on.
    """

    pages: Tensor
    page_starts: Tensor
    lengths: Tensor
    biased: bool = False  # whether the cache's key_bias is added to the scores
    # For a GPU, the bounds of blocks of at most TILE_ROWS rows that share their pages. None if no two do.
    tiles: Tensor | None = None


def tile_bounds(counts: Iterable[int]) -> list[int]:
    """Compute `PagedKeys.tiles` from the number of query rows in each sequence."""
    bounds = list(accumulate(counts, initial=0))
    return [*(row for start, stop in pairwise(bounds) for row in range(start, stop, TILE_ROWS)), bounds[-1]]
