"""What this CPU has hardware for, as PyTorch reports it."""

from functools import cache

import torch

_FLAGS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
}
_MATRIX_FLAGS = {torch.int8: "amx_int8", torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


@cache
def cpu_flags() -> frozenset[str]:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return frozenset(name for name, present in capabilities.items() if present is True)


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Without them, PyTorch's oneDNN has nothing for a few rows or for int8 that the native kernels lack."""
    return _MATRIX_FLAGS.get(dtype) in cpu_flags() and torch.backends.mkldnn.is_available()


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether PyTorch's products in `dtype` run on instructions made for it."""
    return dtype == torch.float32 or not cpu_flags().isdisjoint(_FLAGS[dtype])
