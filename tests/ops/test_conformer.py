"""The kernels of a FastConformer and its transducer, each beside its plain twin."""

from itertools import accumulate

import pytest
import torch

from stapes.ops.backend import SPARE_POSITIONS, Precision
from stapes.ops.cpu.backend import CpuBackend
from stapes.ops.reference import ReferenceBackend


def assert_matches_twin(kernels, name, *arguments):
    found, wanted = (
        getattr(ops, name)(*arguments)
        for ops in (CpuBackend(Precision(), kernels), ReferenceBackend(Precision()))
    )
    torch.testing.assert_close(found, wanted, atol=3e-5, rtol=3e-5)


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)])


@pytest.mark.parametrize("lengths", [[1], [5, 6, 7], [16, 1, 33], [150]])
@pytest.mark.parametrize("head_size", [16, 48, 128])
def test_relative_attention(kernels, lengths, head_size):
    q, k, v = torch.randn(sum(lengths), 6 * head_size).chunk(3, 1)
    positions = torch.randn(2 * head_size, 2 * (max(lengths) + SPARE_POSITIONS) + 1)
    arguments = q, k, v, positions, torch.randn(2 * head_size), offsets_of(lengths), head_size
    assert_matches_twin(kernels, "relative_attention", *arguments)


@pytest.mark.parametrize("lengths", [[1], [3, 20, 2]])
@pytest.mark.parametrize("width", [16, 176])
def test_gated_depthwise(kernels, lengths, width):
    x, taps = 3 * torch.randn(sum(lengths), 2 * width), torch.randn(9, width)
    assert_matches_twin(kernels, "gated_depthwise", x, taps, torch.randn(width), offsets_of(lengths))


@pytest.mark.parametrize("frames", [[1], [2, 3, 4, 5], [12], [13, 50]])
def test_the_stems_convolutions(kernels, frames):
    first, second = torch.randn(2, 10, 32)
    assert_matches_twin(kernels, "halve", torch.randn(sum(frames) * 10, 32), frames, first)
    assert_matches_twin(kernels, "halve_twice", torch.randn(sum(frames), 24), frames, first, second)


def test_lstm_cell(kernels):
    assert_matches_twin(kernels, "lstm_cell", 9 * torch.randn(3, 4 * 48), torch.randn(3, 96)[:, 48:])
