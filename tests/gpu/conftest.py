from functools import partial

import pytest
import torch

from stapes.engine.startup import placement
from tests.gpu.pretend import CPU, DEVICE, PretendGpu


@pytest.fixture
def gpu(monkeypatch):
    """`device="cuda"` gives a pretend GPU with the Triton kernels, and "xpu" the same without them."""
    from triton.runtime.interpreter import InterpretedFunction

    pretend, run, kind = PretendGpu(total=64 << 20), InterpretedFunction.run, {}

    def claim(name, *_):
        kind["name"] = name
        return CPU if name == "cpu" else DEVICE

    monkeypatch.setattr(placement, "claim_device", claim)
    monkeypatch.setattr("stapes.ops.select.has_triton_kernels", lambda _: kind.get("name") == "cuda")
    monkeypatch.setattr(torch, "get_device_module", lambda _: pretend)
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda self, *a, **k: pretend.launch(partial(run, self), a, k)
    )
    threads = torch.get_num_threads()
    with torch.inference_mode(), pretend:
        yield pretend
    torch.set_num_threads(threads)
