"""Each Triton kernel beside its plain twin. The tests run the same cases under Triton's interpreter."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from stapes.ops.backend import SPARE_POSITIONS, HeadNorm, LayerNorm, LinearWeights, Precision, SharedKeys
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys, tile_bounds
from stapes.ops.pages import pages_for, slots_of
from stapes.ops.reference import ReferenceBackend

# Of the worst row's error, relative to its size: a few roundings of each type.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class Inputs:
    """The same random values for both sides, rounded to `dtype` first."""

    def __init__(self, ops: ReferenceBackend, dtype: torch.dtype) -> None:
        self.ops, self.dtype, self.generator = ops, dtype, torch.Generator().manual_seed(0)

    def host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).float()

    def wide(self, *shape: int) -> Tensor:
        return self.host(*shape).to(self.ops.device)

    def narrow(self, *shape: int) -> Tensor:
        return self.wide(*shape).to(self.ops.precision.dtype)

    def indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values).to(self.ops.device)


def _packed(lengths: list[int], heads: int, size: int, biased: bool, given: Inputs) -> Tensor:
    q, k, v = given.narrow(sum(lengths), 3 * heads * size).chunk(3, 1)
    bias = 2 * given.wide(len(q)) if biased else None
    return given.ops.attention(q, k, v, torch.tensor([0, *accumulate(lengths)]), bias, size)


def _shared(given: Inputs) -> Tensor:
    """The sequences attend to all, some and none of the shared keys."""
    q, k, v = given.narrow(90, 3 * 128).chunk(3, 1)
    shared = SharedKeys(*given.narrow(2, 70, 128), given.wide(70), torch.tensor([0, 33, 70]))
    return given.ops.shared_attention(q, k, v, torch.tensor([0, 5, 80, 90]), given.wide(90), shared, 64)


def _relative(lengths: list[int], heads: int, size: int, given: Inputs) -> Tensor:
    q, k, v = given.narrow(sum(lengths), 3 * heads * size).chunk(3, 1)
    positions = given.wide(heads * size, 2 * (max(lengths) + SPARE_POSITIONS) + 1)
    offsets = torch.tensor([0, *accumulate(lengths)])
    return given.ops.relative_attention(q, k, v, positions, given.wide(heads * size), offsets, size)


def _gated_depthwise(given: Inputs) -> Tensor:
    offsets = torch.tensor([0, 3, 23, 24])
    return given.ops.gated_depthwise(given.narrow(24, 2 * 176), given.wide(9, 176), given.wide(176), offsets)


def _paged(
    queries: list[int],
    heads: int,
    key_heads: int,
    size: int,
    biased: bool,
    given: Inputs,
    longest: int = 200,
    first_page: int = 0,
) -> Tensor:
    """The last `queries` of each sequence's positions attend, on pages that are otherwise full of NaN."""
    stored, count = [1, 64, 65, longest], pages_for(longest) + 8
    order = iter((first_page + torch.randperm(count, generator=given.generator)).tolist())
    pages = [[next(order) for _ in range(pages_for(n))] for n in stored]
    slots = given.indices(
        [slot for own, n in zip(pages, stored, strict=True) for slot in slots_of(own, 0, n)]
    )
    shape, ops = CacheShape(2, key_heads, size), given.ops
    cache = PagedCache(shape, first_page + count, ops.precision.dtype, ops.device)
    cache.layers[1][first_page:].fill_(torch.nan)
    cache.key_bias.fill_(torch.nan)
    cache.key_bias[slots] = given.wide(len(slots))
    ops.write_cache(*given.narrow(len(slots), 2 * key_heads * size).chunk(2, 1), slots, cache, 1)

    sequences = zip(accumulate(map(len, pages), initial=0), stored, queries, strict=False)
    rows = [(first, n - i) for first, n, asking in sequences for i in reversed(range(asking))]
    starts, lengths = (given.indices(list(column)) for column in zip(*rows, strict=True))
    tiles = given.indices(tile_bounds(queries)) if max(queries) > 1 else None
    keys = PagedKeys(given.indices([page for own in pages for page in own]), starts, lengths, biased, tiles)
    return ops.paged_attention(given.narrow(len(rows), 2 * heads * size)[:, : heads * size], keys, cache, 1)


def _linear(width: int, centred: bool, given: Inputs) -> Tensor:
    scale, shift = 1 + given.host(width) / 8, given.host(width)
    norm = LayerNorm(scale, shift if centred else torch.zeros_like(shift), 1e-5, centred)
    weights = LinearWeights(
        given.host(45, width) / 16,
        given.host(45) if centred else None,
        norm,
        activation="gelu" if centred else None,
        inner=centred,
    )
    return given.ops.linear(lambda: weights)(
        3 + 50 * given.wide(5, width), None if centred else given.wide(5, 45)
    )


def _rotation(heads: int, size: int, normed: bool, given: Inputs) -> Tensor:
    norm = HeadNorm(1 + given.wide(size) / 8, 1e-6) if normed else None
    return given.ops.rotate_heads(given.narrow(5, 2 * heads * size).chunk(2, 1)[1], given.wide(5, size), norm)


CASES: dict[str, Callable[[Inputs], Tensor]] = {
    "packed attention, 64, folded": partial(_packed, [130, 1, 47], 2, 64, True),
    "packed attention, 80": partial(_packed, [3, 64, 65], 2, 80, False),
    "packed attention, 128": partial(_packed, [70], 1, 128, False),
    "packed attention, constant padding": _shared,
    "relative attention, 48": partial(_relative, [1, 33, 70], 2, 48),
    "relative attention, 128": partial(_relative, [40], 1, 128),
    "paged attention, 64, decoding, folded": partial(_paged, [1, 1, 1, 1], 2, 2, 64, True),
    "paged attention, 128, decoding, shared keys": partial(_paged, [1, 1, 1, 1], 4, 2, 128, False),
    "paged attention, 48, prompts, folded": partial(_paged, [1, 1, 3, 70], 2, 2, 48, True),
    "paged attention, 128, prompts, shared keys": partial(_paged, [1, 64, 65, 2], 2, 1, 128, False),
    "layer norm": partial(_linear, 1280, True),
    "RMS norm": partial(_linear, 3584, False),
    "gated SiLU": lambda given: given.ops.gated_silu(given.narrow(3, 2 * 1100)),
    "rotary positions": partial(_rotation, 4, 128, False),
    "rotary positions, normed": partial(_rotation, 3, 48, True),
    "depthwise convolution": lambda given: given.ops.depthwise(given.narrow(7, 32), given.wide(11, 32)),
    "gated depthwise convolution": _gated_depthwise,
    "strided convolutions": lambda given: given.ops.halve_twice(
        given.wide(14, 24), [1, 6, 7], *given.wide(2, 10, 80)
    ),
}
# Too slow for the interpreter. In the last, the pages lie beyond what 32 bits can count.
FULL_SIZE_CASES: dict[str, Callable[[Inputs], Tensor]] = {
    "packed attention, large-v3": partial(_packed, [1500, 480], 20, 64, True),
    "relative attention, Parakeet": partial(_relative, [375, 88], 8, 128),
    "paged attention, Qwen2-Audio's prompts": partial(
        _paged, [1, 1, 3, 788], 32, 32, 128, False, longest=788
    ),
    "paged attention, large-v3, far pages": partial(
        _paged, [1] * 4, 20, 20, 64, True, longest=1500, first_page=6600
    ),
}


@torch.inference_mode()
def error_of(case: str, dtype: torch.dtype, device: torch.device) -> float:
    from stapes.ops.cuda.backend import CudaBackend

    run = (CASES | FULL_SIZE_CASES)[case]
    found = run(Inputs(CudaBackend(Precision(dtype), device), dtype)).float().cpu()
    wanted = run(Inputs(ReferenceBackend(Precision()), dtype))
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(nan=torch.inf).max())


def check_kernels(device: torch.device) -> Iterator[tuple[str, float, float]]:
    """What was checked, its error and its limit."""
    for dtype, tolerance in TOLERANCES.items():
        for case in CASES | FULL_SIZE_CASES:
            yield f"{case}, {str(dtype).removeprefix('torch.')}", error_of(case, dtype, device), tolerance
