from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from stapes.ops import quantize
from stapes.ops.backend import LayerNorm, LinearWeights
from stapes.ops.cpu import linear
from stapes.ops.cpu.linear import NativeFloatLinear, NativeInt8Linear, OneDnnSelector, pack, round_to_int8
from stapes.ops.memory import Arena
from stapes.ops.reference import FloatLinear, Int8Linear

SHAPES = [(1, 128, 16), (5, 80, 7), (13, 201, 33), (31, 384, 1000), (200, 3072, 70), (530, 256, 129)]


def random_weights(inputs, outputs, *, norm=True, activation=None):
    before = LayerNorm(torch.rand(inputs) + 0.5, torch.randn(inputs), 1e-5) if norm else None
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return LinearWeights(weight, torch.randn(outputs), before, activation, many_rows=True)


def int8_layer(kernels, weights, selector=None):
    return NativeInt8Linear(kernels, pack(kernels, round_to_int8(kernels, weights), Arena()), selector)


def relative_error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


class AlwaysOneDnn:
    def prefers_onednn(self, *_):
        return True


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("fused", [False, True])
def test_int8_matches_its_twin_and_is_near_float(kernels, rows, inputs, outputs, fused):
    weights = random_weights(inputs, outputs, norm=fused, activation="gelu" if fused else None)
    x = (torch.randn(rows, inputs + 3) + 0.5)[:, 3:]
    residual = torch.randn(rows, outputs) if fused else None
    found = int8_layer(kernels, weights)(x, residual)
    # The twins differ only where a float lands on the other side of a rounding boundary.
    assert relative_error(found, Int8Linear(weights)(x, residual)) < 5e-4
    assert relative_error(found, FloatLinear(weights, torch.float32)(x, residual)) < 0.025


@pytest.mark.parametrize("inputs", [128, 201])
def test_an_rms_norm_leaves_the_mean_alone(kernels, inputs):
    norm = LayerNorm(torch.rand(inputs) + 0.5, torch.zeros(inputs), 1e-6, centred=False)
    weights, x = LinearWeights(torch.randn(40, inputs), norm=norm), torch.randn(9, inputs) + 2
    wanted = F.rms_norm(x, [inputs], norm.weight, 1e-6) @ weights.weight.T
    found = int8_layer(kernels, weights)(x)
    assert relative_error(found, Int8Linear(weights)(x)) < 5e-4
    assert relative_error(found, wanted) < 0.025
    assert relative_error(FloatLinear(weights, torch.float32)(x), wanted) < 1e-6


def hostile_rows(columns):
    """Rows that after rotation are flat, spiked, paired or confined to one 16-bit lane."""
    index = torch.arange(columns)
    shapes = [
        index >= 0,
        index == 5,
        index // 2 == 3,
        index % 4 < 2,
        index % 64 == 0,
        (index % 4 < 2) & (index < 8),
    ]
    targets = torch.stack(shapes).float()
    targets = torch.cat([targets, -targets, targets * (-1) ** index, torch.randn(20, columns).sign()])
    return (targets.view(len(targets), -1, 128) @ quantize._hadamard()).flatten(1)


@pytest.mark.parametrize("columns", [128, 5120])
def test_integer_sums_are_exact_at_the_extremes(kernels, columns):
    x, ones = hostile_rows(columns), torch.ones(columns)
    rows = len(x)
    values, weight = (torch.empty(rows, columns, dtype=torch.int8) for _ in range(2))
    scales = torch.empty(rows)
    kernels.quantize_weight(x, ones, weight, scales)
    kernels.quantize_rows(x, (None, ones, False), values, scales)
    assert values.abs().max() == weight.abs().max() == 127

    packed = torch.empty((rows + -rows % kernels.int8_panel) * columns, dtype=torch.int8)
    kernels.pack_int8(weight, packed)
    out = torch.empty(rows, rows)
    kernels.int8_linear(x, (None, ones, False), packed, torch.ones(rows), (None, None, None), out)
    assert torch.equal(out, (values.long() @ weight.long().T).float() * scales[:, None])


def test_an_outlier_channel_does_not_drown_the_rest(kernels):
    weights = random_weights(768, 64, norm=False)
    weights.weight[:, 7] *= 0.01
    x = torch.randn(20, 768)
    x[:, 7] = 100
    found = int8_layer(kernels, weights)(x)
    assert relative_error(found, FloatLinear(weights, torch.float32)(x)) < 0.025


@pytest.mark.parametrize("kind", ["int8", "float"])
def test_a_row_has_the_same_bits_in_any_batch_at_any_thread_count(kernels, kind):
    weights = random_weights(384, 200, norm=kind == "int8", activation="gelu")
    x = torch.randn(50, 384)
    results = []
    for threads, batch in [(2, 50), (1, 1), (3, 7)]:
        torch.set_num_threads(threads)
        layer = (
            int8_layer(kernels, weights) if kind == "int8" else NativeFloatLinear(kernels, weights, Arena())
        )
        results.append(torch.cat([layer(rows) for rows in x.split(batch)]))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_row_shows_and_spares_its_neighbours(kernels, poison):
    layer = int8_layer(kernels, random_weights(256, 40, norm=False, activation="gelu"))
    x = torch.randn(3, 256)
    clean = layer(x)
    x[1, 9] = poison
    found = layer(x)
    assert found[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])


def test_zeros_give_the_bias(kernels):
    weights = LinearWeights(torch.zeros(8, 64), torch.randn(8))
    assert torch.equal(int8_layer(kernels, weights)(torch.zeros(1, 64))[0], weights.bias)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(40, 201, 40), (1100, 256, 72)])
def test_onednn_gives_the_same_bits(kernels, rows, inputs, outputs):
    weights = random_weights(inputs, outputs, activation="gelu")
    layer = int8_layer(kernels, weights, AlwaysOneDnn())
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    assert layer.uses_onednn
    assert torch.equal(layer(x, residual), int8_layer(kernels, weights)(x, residual))


@pytest.mark.parametrize(
    ("seconds", "exact", "wins"), [(0.5, True, True), (0.95, True, False), (0.5, False, False)]
)
def test_onednn_is_used_only_if_exact_and_clearly_faster(monkeypatch, seconds, exact, wins):
    def onednn(x):
        return x if exact else x + 1

    monkeypatch.setattr(linear, "_seconds", lambda layer, x: seconds if layer is onednn else 1.0)
    assert OneDnnSelector().prefers_onednn(onednn, torch.clone, 8, 8) == wins


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_matches_pytorch(kernels, rows, inputs, outputs, dtype):
    weights = random_weights(inputs, outputs, norm=rows > 10, activation="gelu")
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    rounded = replace(weights, weight=weights.weight.to(dtype), bias=weights.bias.to(dtype))
    wanted = FloatLinear(rounded, torch.float32)(x, residual)
    found = NativeFloatLinear(kernels, weights, Arena(), dtype)(x, residual)
    torch.testing.assert_close(found, wanted, atol=3e-5, rtol=1e-5)


def test_gelu_is_within_a_millionth(kernels):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e30, 1e30])])[:, None]
    found = NativeFloatLinear(kernels, LinearWeights(torch.ones(1, 1), activation="gelu"), Arena())(x)
    torch.testing.assert_close(found.double(), F.gelu(x.double()), atol=1e-6, rtol=1e-7)
