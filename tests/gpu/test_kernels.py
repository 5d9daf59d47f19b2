import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu.kernel_parity import CASES, TOLERANCES, error_of
from tests.gpu.pretend import CPU

KERNELS = {
    "packed_attention",
    "paged_attention",
    "normalise",
    "gated_silu",
    "rotate_heads",
    "write_cache",
    "relative_attention",
    "gated_depthwise",
    "halve",
}
SMALLEST_SHARED_MEMORY = 99 << 10  # of the GPUs from Ampere on


# The interpreter computes in NumPy, which has no bfloat16.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_matches_its_twin(case, dtype, monkeypatch):
    monkeypatch.setattr("stapes.ops.devices.multiplies_natively", lambda _: True)
    assert error_of(case, dtype, CPU) <= TOLERANCES[dtype]


@pytest.mark.slow
def test_pages_beyond_32_bits():
    assert error_of("paged attention, large-v3, far pages", torch.float32, CPU) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100, 120))]
)
@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float16", "float32"))]
)
def test_the_kernels_compile_ahead_of_time(capability, dtype, tmp_path, request):
    run = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability), dtype],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    compiled = list(map(json.loads, run.stdout.splitlines()))
    assert {each["kernel"] for each in compiled if each["bytes"]} == KERNELS
    assert [each for each in compiled if each["shared"] > SMALLEST_SHARED_MEMORY] == []
    assert all(each["mma"] == (dtype != "float32") for each in compiled if "attention" in each["kernel"])
