from itertools import accumulate

import pytest
import torch

from stapes.ops.backend import Precision, SharedKeys
from stapes.ops.cache import KEYS, VALUES, CacheShape, PagedCache, PagedKeys
from stapes.ops.cpu.backend import CpuBackend
from stapes.ops.pages import pages_for, slots_of
from stapes.ops.reference import ReferenceBackend

PLAIN = ReferenceBackend(Precision())
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def ops(kernels):
    return CpuBackend(Precision(), kernels)


@pytest.mark.parametrize("lengths", [[1], [3, 64, 65], [130, 1, 47], [517]])
@pytest.mark.parametrize(("heads", "size"), [(3, 64), (1, 16), (2, 80)])
@pytest.mark.parametrize("biased", [False, True])
def test_packed_attention_matches_its_twin(ops, lengths, heads, size, biased):
    q, k, v = (2 * torch.randn(sum(lengths), 3 * heads * size)).chunk(3, 1)
    arguments = (
        q,
        k,
        v,
        torch.tensor([0, *accumulate(lengths)]),
        3 * torch.rand(len(q)) if biased else None,
        size,
    )
    torch.testing.assert_close(ops.attention(*arguments), PLAIN.attention(*arguments), atol=5e-5, rtol=1e-4)


@pytest.fixture
def coarse(kernels):
    return CpuBackend(Precision(torch.float16), kernels)


@pytest.fixture
def int8(kernels):
    return CpuBackend(Precision(torch.float16, int8=True), kernels)


@pytest.mark.parametrize("lengths", [[1], [3, 64, 65], [517]])
@pytest.mark.parametrize("size", [32, 64])
def test_attention_beside_int8_layers_is_about_as_fine_as_they_are(int8, lengths, size):
    q, k, v = torch.randn(sum(lengths), 6 * size).chunk(3, 1)
    # What all keys have in common must cost no precision.
    arguments = (q, k + 20 * torch.randn(2 * size), v, torch.tensor([0, *accumulate(lengths)]), None, size)
    wanted = PLAIN.attention(*arguments)
    assert (int8.attention(*arguments) - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("pattern", [[1.0], [1.0, -1.0], [1.0] * 2 + [0.0] * 62, [1.0] + [0.0] * 63])
def test_scores_from_bytes_neither_wrap_nor_saturate(int8, pattern):
    row = torch.tensor(pattern).repeat(64 // len(pattern))
    rows = 3 * torch.stack([row, -row]) / row.norm()
    arguments = (rows, rows, torch.randn(2, 64), torch.tensor([0, 2]), None, 64)
    torch.testing.assert_close(int8.attention(*arguments), PLAIN.attention(*arguments), atol=0.05, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("ops", 1e-4), ("coarse", 5e-3), ("int8", 0.1)])
def test_shared_keys_count_as_a_sequences_own(request, kernels, precision, tolerance):
    q, k, v = torch.randn(3, 100, 128)
    bias, offsets = torch.rand(100), torch.tensor([0, 1, 70, 100])
    shared = SharedKeys(*torch.randn(2, 90, 128), 3 * torch.rand(90), torch.tensor([0, 33, 90]))
    plain = PLAIN.shared_attention(q, k, v, offsets, bias, shared, 64)
    found = request.getfixturevalue(precision).shared_attention(q, k, v, offsets, bias, shared, 64)
    torch.testing.assert_close(found, plain, atol=tolerance, rtol=0)
    pairs = ((q, shared.k), (k, shared.k), (v, shared.v), (bias, shared.bias))
    *joined, joined_bias = (torch.cat([own[1:70], other[33:]]) for own, other in pairs)
    wanted = PLAIN.attention(*joined, torch.tensor([0, 126]), joined_bias, 64)
    torch.testing.assert_close(plain[1:70], wanted[:69])


@pytest.mark.parametrize("lengths", [[1], [3, 64, 65], [517]])
@pytest.mark.parametrize("size", [16, 64, 128, 144])
def test_coarse_attention_has_the_error_of_float16(coarse, lengths, size):
    q, k, v = torch.randn(sum(lengths), 6 * size).chunk(3, 1)
    rest = (torch.tensor([0, *accumulate(lengths)]), 3 * torch.rand(len(q)), size)
    wanted = PLAIN.attention(q, k, v, *rest)
    in_float16 = PLAIN.attention(*(x.half().float() for x in (q, k, v)), *rest)
    assert (coarse.attention(q, k, v, *rest) - wanted).norm() < 2 * (in_float16 - wanted).norm()


def test_coarse_attention_at_the_extremes(coarse):
    ones, offsets = torch.ones(1500, 128), torch.tensor([0, 1500])
    for q, v in [(ones, ones), (-1e4 * ones, -ones), (0 * ones, 0 * ones)]:
        torch.testing.assert_close(coarse.attention(q, q, v, offsets, None, 128), v)
    # One key takes nearly all the weight, and the 1499 others together still count.
    sink, v = torch.zeros(1500), ones.clone()
    sink[0], v[0] = 10, 0
    wanted = PLAIN.attention(ones, ones, v, offsets, sink, 128)
    torch.testing.assert_close(coarse.attention(ones, ones, v, offsets, sink, 128), wanted, atol=0, rtol=0.05)


@pytest.mark.parametrize("precision", ["ops", "coarse", "int8"])
@pytest.mark.parametrize("operand", range(3))
def test_nan_shows_in_its_own_sequence_only(request, kernels, precision, operand):
    qkv = torch.randn(3, 40, 64)
    qkv[operand, 5, 9] = torch.nan
    found = request.getfixturevalue(precision).attention(*qkv, torch.tensor([0, 21, 40]), None, 64)
    assert found[5].isnan().any()
    assert found[21:].isfinite().all()


def test_a_key_with_bias_log_w_counts_as_w_copies(ops):
    q, k, v = torch.randn(3, 5, 64)
    copies = torch.tensor([1, 1, 7, 1, 30])
    folded = ops.attention(q, k, v, torch.tensor([0, 5]), copies.log(), 32)
    full = PLAIN.attention(
        *(x.repeat_interleave(copies, 0) for x in (q, k, v)), torch.tensor([0, 40]), None, 32
    )
    torch.testing.assert_close(folded.repeat_interleave(copies, 0), full)


def test_huge_scores_do_not_overflow(ops):
    q, k, v = torch.randn(3, 100, 64)
    arguments = (100 * q, 100 * k, v, torch.tensor([0, 100]), None, 64)
    torch.testing.assert_close(ops.attention(*arguments), PLAIN.attention(*arguments), atol=2e-2, rtol=0)


@pytest.mark.parametrize("precision", ["ops", "coarse", "int8"])
def test_a_sequence_has_the_same_bits_alone_and_packed(request, kernels, precision):
    ops = request.getfixturevalue(precision)
    q, k, v = torch.randn(3, 300, 128)
    packed = ops.attention(q, k, v, torch.tensor([0, 101, 300]), None, 64)
    torch.set_num_threads(3)
    assert torch.equal(
        packed[101:], ops.attention(q[101:], k[101:], v[101:], torch.tensor([0, 199]), None, 64)
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(3, 3, 64), (4, 2, 16), (1, 1, 144)])
@pytest.mark.parametrize("biased", [False, True])
def test_paged_attention_matches_its_twin(ops, dtype, heads, key_heads, size, biased):
    # (positions stored, the last how many of them are queries)
    sequences = [(1, 1), (64, 1), (65, 3), (200, 11)]
    pages = torch.randperm(12).split([1, 1, 2, 4, 4])[:4]
    slots = torch.tensor(
        [s for p, (n, _) in zip(pages, sequences, strict=True) for s in slots_of(p.tolist(), 0, n)]
    )
    k, v = torch.randn(len(slots), 2 * key_heads * size).chunk(2, 1)
    bias = torch.rand(len(slots))
    starts = accumulate((pages_for(stored) for stored, _ in sequences), initial=0)
    rows = [
        (first, n - i) for first, (n, queries) in zip(starts, sequences, strict=False) for i in range(queries)
    ]
    keys = PagedKeys(torch.cat(pages), *torch.tensor(rows).T.contiguous(), biased)
    q = torch.randn(len(rows), heads * size)

    results = []
    for backend in (ops, PLAIN):
        cache = PagedCache(CacheShape(2, key_heads, size), 12, dtype)
        # What a failed request may have left behind.
        cache.layers[1].view(torch.int8).fill_(-1)  # NaN in every type, and in the scales
        cache.key_bias.fill_(torch.nan)
        cache.key_bias[slots] = bias
        backend.write_cache(k, v, slots, cache, 1)
        results.append(backend.paged_attention(q, keys, cache, 1))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "slots",
    [
        [*range(5, 150)],
        [*range(50, 64), *range(128, 170)],
        [*range(15), 16, 15, *range(17, 64)],
        [*range(99, 0, -1)],
    ],
    ids=["across pages", "with a gap", "two swapped", "backwards"],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_rows_land_in_their_slots_and_nowhere_else(ops, slots, dtype):
    k, v = torch.randn(2, len(slots), 128)
    caches = [PagedCache(CacheShape(1, 2, 64), 3, dtype) for _ in range(2)]
    for backend, cache in zip((ops, PLAIN), caches, strict=True):
        backend.write_cache(k, v, torch.tensor(slots), cache, 0)
    assert torch.equal(*(cache.layers[0] for cache in caches))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cache_rounds_as_pytorch_does(ops, dtype):
    values = torch.randn(64, 64) * torch.logspace(-9, 5, 64)
    values[0, :6] = torch.tensor([0, torch.inf, torch.nan, 65504, 65520, 1 + 2**-11])
    cache = PagedCache(CacheShape(1, 1, 64), 1, dtype)
    ops.write_cache(values, values, torch.arange(64), cache, 0)
    stored = cache.layers[0][0, 1, 0].view(64, 64)
    torch.testing.assert_close(stored, values.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("part", [KEYS, VALUES])
def test_an_int8_cache_rounds_each_head_by_its_own_size_and_keeps_nan(ops, part):
    rows = torch.randn(64, 2, 64) * torch.logspace(-6, 6, 128).view(64, 2, 1)
    rows[5], rows[9, 1, 3], rows[20, 0, 0] = 0, torch.nan, torch.inf
    cache = PagedCache(CacheShape(1, 2, 64), 1, torch.int8)
    ops.write_cache(rows.flatten(1), rows.flatten(1), torch.arange(64), cache, 0)
    stored = cache.read(0, part, torch.tensor([0]))[0].transpose(0, 1)
    is_finite = rows.isfinite().all(2)
    assert stored[~is_finite].isnan().all()
    assert ((stored - rows).abs().amax(2) <= rows.abs().amax(2) / 253)[is_finite].all()
