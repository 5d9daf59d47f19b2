"""What this CPU has hardware for, as PyTorch reports it."""

from functools import cache

import torch

_FLAGS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
}


@cache
def cpu_flags() -> frozenset[str]:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return frozenset(name for name, present in capabilities.items() if present is True)


def onednn_may_be_faster() -> bool:
    """At int8 products. Without AMX it has no instruction that the native kernels lack."""
    return "amx_int8" in cpu_flags() and torch.backends.mkldnn.is_available()


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether PyTorch's products in `dtype` run on instructions made for it."""
    return dtype == torch.float32 or not cpu_flags().isdisjoint(_FLAGS[dtype])
