"""Choosing a device, asking what it can compute, and copying tensors without waiting for its queue."""

import logging
import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stapes.errors import StartupError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_ACCELERATORS = ("cuda", "xpu")
# PyTorch's names for the CPU features that multiply each type: with vector instructions or AMX, and with AMX
# alone.
_ARITHMETIC_FLAGS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
}
_MATRIX_FLAGS = {torch.int8: "amx_int8", torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


def claim_device(name: str, index: int, count: int) -> torch.device:
    """Select the device of process `index` among `count`. `name` may give the first one, as in cuda:2."""
    kind, _, first = name.partition(":")
    if kind == "auto":
        kind = _detect_device_type(count)
    if kind == "cpu":
        return CPU
    runtime, start = torch.get_device_module(kind), int(first or 0)
    if not runtime.is_available():
        raise StartupError(
            f"PyTorch {torch.__version__} finds no {kind} device; check the driver and that this build of "
            "PyTorch is made for it, or use --device cpu"
        )
    if start + count > runtime.device_count():
        raise StartupError(
            f"the device and parallel sizes given need {start + count} {kind} devices, and there are "
            f"{runtime.device_count()}"
        )
    if kind == "cuda" and (problem := _unsupported_gpu(range(start, start + count))):
        raise StartupError(f"{problem}, or use --device cpu")
    runtime.set_device(start + index)
    return torch.device(kind, start + index)


def _detect_device_type(count: int) -> str:
    if torch.cuda.is_available():
        problem = _unsupported_gpu(range(min(count, torch.cuda.device_count())))
        if not problem:
            return "cuda"
        log.warning("The GPU is not used. %s", problem)
    return "xpu" if torch.xpu.is_available() else "cpu"


def _unsupported_gpu(gpus: range) -> str | None:
    """Describe the first of `gpus` for which this build of PyTorch has no code, if there is one.

    PyTorch calls such a GPU available; its CUDA 13 build has no code before sm_75. Each process checks the
    GPUs of all processes, so that they make the same choice.
    """
    matches = (re.match(r"sm_(\d+)", name) for name in torch.cuda.get_arch_list())
    architectures = [int(match[1]) for match in matches if match]
    for gpu in gpus:
        major, minor = torch.cuda.get_device_capability(gpu)
        if architectures and 10 * major + minor < min(architectures):
            return (
                f"{torch.cuda.get_device_name(gpu)} is sm_{major}{minor}, and PyTorch {torch.__version__} "
                f"needs sm_{min(architectures)} or newer; install its CUDA 12.6 build, or choose another "
                "card with CUDA_VISIBLE_DEVICES"
            )
    return None


@cache
def cpu_flags() -> frozenset[str]:
    """PyTorch's names for this CPU's features. Empty if this PyTorch cannot list them."""
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return frozenset(name for name, present in capabilities.items() if present is True)


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether oneDNN can use AMX for `dtype`.

    Without AMX, oneDNN is no faster than the native kernels on a few rows or in int8.
    """
    return _MATRIX_FLAGS.get(dtype) in cpu_flags() and torch.backends.mkldnn.is_available()


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether PyTorch's products in `dtype` run on instructions made for it."""
    return dtype == torch.float32 or not cpu_flags().isdisjoint(_ARITHMETIC_FLAGS[dtype])


def has_arithmetic(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device multiplies in `dtype` without emulation."""
    if device == CPU:
        return multiplies_natively(dtype)
    runtime = torch.get_device_module(device)
    return dtype != torch.bfloat16 or runtime.is_bf16_supported(including_emulation=False)


def is_broken(device: torch.device) -> bool:
    """Whether a kernel fault has left the device unusable, so that every later call would fail.

    Running out of memory does not count.
    """
    try:
        torch.zeros(1, device=device).item()
    except torch.OutOfMemoryError:
        return False
    except Exception:
        return True
    return False


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for it."""
    if device == CPU:
        return tensor
    # A copy from ordinary memory would first wait for all the work in the queue.
    if device.type in _ACCELERATORS:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_padded(arrays: Sequence[NDArray[np.float32]], width: int, device: torch.device) -> Tensor:
    """Upload each array as one zero-padded row. The zeros are made on the device, not copied."""
    rows = torch.zeros(len(arrays), width, dtype=torch.float32, device=device)
    for row, array in zip(rows, arrays, strict=True):
        staged = torch.empty(len(array), dtype=torch.float32, pin_memory=device.type in _ACCELERATORS)
        staged.numpy()[:] = array
        row[: len(array)].copy_(staged, non_blocking=True)
    return rows


def indices(values: ArrayLike, device: torch.device) -> Tensor:
    """Upload integers as int64. Going through NumPy is several times faster than `torch.tensor`."""
    return upload(torch.from_numpy(np.array(values, np.int64)), device)


class Download:
    """An asynchronous copy of tensors to main memory. `wait` does not wait for work queued after it."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors, self._copied = tensors, None
        if device != CPU:
            self._tensors = [tensor.to(CPU, non_blocking=True) for tensor in tensors]
            self._copied = torch.get_device_module(device).Event()
            self._copied.record()

    def wait(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._tensors
