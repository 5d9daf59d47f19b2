"""The kernels of the speaker models, each beside its plain twin."""

import pytest
import torch

from stapes.ops.backend import Precision
from stapes.ops.cpu.backend import CpuBackend
from stapes.ops.reference import ReferenceBackend


def both(kernels):
    return CpuBackend(Precision(), kernels), ReferenceBackend(Precision())


@pytest.mark.parametrize(("outputs", "taps", "inputs"), [(32, 9, 1), (32, 3, 128), (60, 5, 80), (7, 1, 33)])
@pytest.mark.parametrize("rows", [1, 29])
@pytest.mark.parametrize("relu", [False, True])
def test_convolution(kernels, outputs, taps, inputs, rows, relu):
    weight, bias, x = torch.randn(outputs, taps, inputs), torch.randn(outputs), torch.randn(11, inputs)
    sources, residual = torch.randint(-3, 14, (rows, taps)), torch.randn(rows, outputs) if relu else None
    found, wanted = (ops.convolution(weight, bias, relu=relu)(x, sources, residual) for ops in both(kernels))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("sequences", "steps"), [(1, 1), (3, 17), (9, 4)])
def test_bidirectional_lstm(kernels, sequences, steps):
    weights = torch.randn(2, 512, 60) / 8, torch.randn(2, 512, 128) / 8, torch.randn(2, 512)
    x = torch.randn(sequences * steps, 60)
    found, wanted = (ops.bidirectional_lstm(*weights)(x, steps) for ops in both(kernels))
    torch.testing.assert_close(found, wanted, atol=3e-5, rtol=3e-5)
