"""Each native kernel beside its float32 twin, at whisper-small's shapes: python -m benchmarks.kernels"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from stapes.ops.backend import Backend, LayerNorm, LinearWeights, Precision
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys
from stapes.ops.pages import PAGE_TOKENS
from stapes.ops.reference import ReferenceBackend
from stapes.ops.select import make_backend

WIDTH, HEADS, ROWS = 768, 12, 528

# A name, the arithmetic operations in one call, and the call.
Case = tuple[str, int, Callable[[], object]]


def linear_cases(ops: Backend) -> Iterator[Case]:
    norm = LayerNorm(torch.ones(WIDTH), torch.zeros(WIDTH), 1e-5)
    for name, rows, inputs, outputs, gelu in [
        ("norm + qkv", ROWS, WIDTH, 3 * WIDTH, False),
        ("norm + expand + gelu", ROWS, WIDTH, 4 * WIDTH, True),
        ("contract + residual", ROWS, 4 * WIDTH, WIDTH, False),
        ("norm + logits", 1, WIDTH, 51865, False),
        ("norm + logits", 16, WIDTH, 51865, False),
    ]:
        before = norm if inputs == WIDTH else None
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        layer = ops.linear(
            partial(LinearWeights, weight, bias, before, "gelu" if gelu else None, many_rows=rows == ROWS)
        )
        call = partial(layer, torch.randn(rows, inputs), None if before else torch.randn(rows, outputs))
        yield f"{name}, {rows} x {inputs} x {outputs}", 2 * rows * inputs * outputs, call


def attention_cases(ops: Backend) -> Iterator[Case]:
    for rows in (ROWS, 1500):
        q, k, v = torch.randn(rows, 3 * WIDTH).chunk(3, 1)
        call = partial(ops.attention, q, k, v, torch.tensor([0, rows]), torch.zeros(rows), WIDTH // HEADS)
        yield f"encoder attention, {rows} rows", 4 * rows * rows * WIDTH, call

    clips, pages, layers = 16, 8, 12
    cache = PagedCache(CacheShape(layers, HEADS, WIDTH // HEADS), clips * pages, ops.precision.dtype)
    for stored in cache.layers:
        stored.normal_()
    lengths = torch.full([clips], pages * PAGE_TOKENS)
    keys = PagedKeys(torch.arange(clips * pages), torch.arange(clips) * pages, lengths, biased=True)
    queries = torch.randn(clips, WIDTH)
    yield (
        f"paged attention, {clips} clips x {layers} layers",
        4 * int(lengths.sum()) * WIDTH * layers,
        lambda: [ops.paged_attention(queries, keys, cache, layer) for layer in range(layers)],
    )


def best_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    native, plain = make_backend(Precision(torch.float16, int8=True)), ReferenceBackend(Precision())
    print(f"{native.isa} kernels, {torch.get_num_threads()} threads")
    print(f"{'':44}{'ms':>8}{'G op/s':>8}{'x PyTorch float32':>19}")
    for cases in (linear_cases, attention_cases):
        for (name, operations, ours), (_, _, theirs) in zip(cases(native), cases(plain), strict=True):
            seconds = best_seconds(ours)
            rate, ratio = operations / seconds / 1e9, best_seconds(theirs) / seconds
            print(f"{name:44}{1000 * seconds:8.2f}{rate:8.0f}{ratio:19.1f}")


if __name__ == "__main__":
    main()
