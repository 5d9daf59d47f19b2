import pytest
import torch

from stapes.ops.backend import HeadNorm, Precision
from stapes.ops.cpu.backend import CpuBackend
from stapes.ops.reference import ReferenceBackend

CALLS = {
    "gated_silu": lambda ops, x, extra: ops.gated_silu(x[:, :90] * 30),
    "rotate": lambda ops, x, extra: ops.rotate_heads(x, x[:, :48].cos(), None),
    "norm and rotate": lambda ops, x, extra: ops.rotate_heads(
        x, x[:, :16].cos(), HeadNorm(extra[0, :16], 1e-6)
    ),
    "depthwise": lambda ops, x, extra: ops.depthwise(x[:, :77], extra[:, :77]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("rows", [1, 4, 70])
def test_each_matches_its_twin(kernels, name, rows):
    x, extra = torch.randn(rows, 99)[:, 3:], torch.randn(11, 96)
    found, wanted = (
        CALLS[name](ops, x, extra)
        for ops in (CpuBackend(Precision(), kernels), ReferenceBackend(Precision()))
    )
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
