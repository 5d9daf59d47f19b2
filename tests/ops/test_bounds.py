"""Arguments that would make a kernel read or write out of bounds are refused on entry."""

import pytest
import torch

X = torch.zeros(4, 64)
CACHE = torch.zeros(2, 2, 1, 64 * 64)
PLAIN = (None, None, None)


def ints(*values):
    return torch.tensor(values)


CALLS = {
    "offsets must run": lambda k: k.attention(X, X, X, ints(0, 5), None, None, 64, 32, X),
    "offsets must rise": lambda k: k.attention(X, X, X, ints(0, 9, 4), None, None, 64, 32, X),
    "head size must": lambda k: k.attention(X, X, X, ints(0, 4), None, None, 24, 32, X),
    "key bias has the wrong shape": lambda k: k.attention(
        X, X, X, ints(0, 4), torch.zeros(3), None, 64, 32, X
    ),
    "k has the wrong element type": lambda k: k.attention(X, X.half(), X, ints(0, 4), None, None, 64, 32, X),
    "v must be contiguous": lambda k: k.attention(
        X, X, torch.zeros(64, 4).T, ints(0, 4), None, None, 64, 32, X
    ),
    "q is empty": lambda k: k.attention(X[:0], X, X, ints(0, 4), None, None, 64, 32, X),
    "q must be an array": lambda k: k.attention("text", X, X, ints(0, 4), None, None, 64, 32, X),
    "firsts is out of range": lambda k: k.attention(
        X, X, X, ints(0, 4), None, (X, X, X[0, :4], ints(5)), 64, 32, X
    ),
    "cache must be": lambda k: k.write_cache(X, X, ints(0, 1, 2, 3), CACHE.to(torch.int8)),
    "slots is out of range": lambda k: k.write_cache(X, X, ints(0, 1, 2, 128), CACHE),
    "pages is out of range": lambda k: k.paged_attention(
        X[:1], CACHE, ints(2), ints(0), ints(1), None, X[:1]
    ),
    "page starts is out": lambda k: k.paged_attention(X[:1], CACHE, ints(0), ints(-1), ints(1), None, X[:1]),
    "lengths is out of range": lambda k: k.paged_attention(
        X[:1], CACHE, ints(0), ints(0), ints(65), None, X[:1]
    ),
    "packed has the wrong shape": lambda k: k.float_linear(X, torch.zeros(5), PLAIN, X),
    "out has the wrong shape": lambda k: k.quantize_rows(
        X, (None, X[0], False), X.to(torch.int8), torch.zeros(4)
    ),
    "x has the wrong shape": lambda k: k.gated_silu(X, X),
    "turns must be as long": lambda k: k.rotate_heads(X, X[:, :48], None, 0, X),
    "norm weight has the wrong": lambda k: k.rotate_heads(X, X, X[0, :16], 0, X),
    "taps must have a middle": lambda k: k.depthwise(X, X, X),
    "sequence that is too long": lambda k: k.relative_attention(
        X, X, X, X.T.contiguous(), X[0], ints(0, 4), 64, X
    ),
    "bias has the wrong shape": lambda k: k.gated_depthwise(X, X[:3, :32], X[0], ints(0, 4), X[:, :32]),
    "filters has the wrong shape": lambda k: k.halve(X, 2, X, X[:1]),
    "gates has the wrong shape": lambda k: k.lstm(X, X[0], X[:2], X),
    "residual has the wrong shape": lambda k: k.dequantize(
        X.int(), torch.zeros(4), X[0], (None, None, X[:3]), X
    ),
}


@pytest.mark.parametrize("complaint", CALLS)
def test_refused(kernels, complaint):
    with pytest.raises(ValueError, match=complaint):
        CALLS[complaint](kernels)


def test_arrays_without_the_fast_exchange_work_too(kernels):
    arguments = [*torch.randn(3, 4, 64), ints(0, 4)]
    fast, slow = torch.empty(2, 4, 64)
    kernels.attention(*arguments, None, None, 64, 32, fast)
    kernels.attention(*(x.numpy() for x in arguments), None, None, 64, 32, slow.numpy())
    assert torch.equal(fast, slow)


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_without_a_counter_is_refused(rank):
    with pytest.raises(ValueError, match="has no counter"):
        pytest.importorskip("stapes._native").meet(torch.zeros(2, 16, dtype=torch.int64), rank, 1)
