import pytest
import torch

from stapes.ops.backend import LinearWeights, Precision
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys
from stapes.ops.cpu.backend import CpuBackend


class Decoder:
    def __init__(self, kernels):
        self.ops = CpuBackend(Precision(torch.float16, int8=True), kernels)
        self.qkv = self.ops.linear(lambda: LinearWeights(torch.randn(192, 64) / 8))
        self.calls = 0

    def layers(self, x, cache, slots, keys):
        self.calls += 1
        q, k, v = self.qkv(x).chunk(3, 1)
        self.ops.write_cache(k, v, slots, cache, 0)
        return self.ops.paged_attention(q, keys, cache, 0)


def new_cache():
    return PagedCache(CacheShape(1, 1, 64), 2, torch.int8)


def inputs_at(position):
    keys = PagedKeys(torch.arange(position // 64 + 1), torch.tensor([0]), torch.tensor([position + 1]))
    return torch.tensor([position]), keys


def test_a_replay_gives_the_same_bits_and_is_recorded_again_for_each_page_and_cache(kernels):
    model, rows = Decoder(kernels), torch.randn(70, 1, 64)
    cache = new_cache()
    wanted = [model.layers(x, cache, *inputs_at(i)) for i, x in enumerate(rows)]
    for length, recordings in ((3, 1), (70, 2)):
        model.calls, cache = 0, new_cache()
        for position in range(length):
            found = model.ops.decode(model.layers, rows[position], cache, *inputs_at(position))
            assert torch.equal(found, wanted[position])
        assert model.calls == recordings


def test_a_replay_checks_its_indices(kernels):
    model, cache, x = Decoder(kernels), new_cache(), torch.randn(1, 64)
    slots, keys = inputs_at(0)
    wanted = model.ops.decode(model.layers, x, cache, slots, keys).clone()
    with pytest.raises(ValueError, match="slots is out of range"):
        model.ops.decode(model.layers, x, cache, slots + 128, keys)
    assert torch.equal(model.ops.decode(model.layers, x, cache, slots, keys), wanted)
    assert model.calls == 1


def test_kernels_run_at_once_after_a_recording_has_failed(kernels):
    model, x = Decoder(kernels), torch.randn(1, 64)
    wanted = model.qkv(x)
    with pytest.raises(ValueError, match="wrong shape"):
        model.ops.decode(model.layers, torch.randn(1, 32), new_cache(), *inputs_at(0))
    assert torch.equal(model.qkv(-x), -wanted)
