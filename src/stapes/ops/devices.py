"""Choosing a device, and moving tensors to and from it without waiting for its queue."""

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
_FLAGS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
}
_MATRIX_FLAGS = {torch.int8: "amx_int8", torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


def claim_device(name: str, index: int, count: int) -> torch.device:
    """The device of process `index` among `count`. `name` may say where counting begins, as cuda:2 does."""
    kind, _, first = name.partition(":")
    if kind == "auto":
        kind = _best_kind(count)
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
    if kind == "cuda" and (complaint := _too_old(range(start, start + count))):
        raise StartupError(f"{complaint}, or use --device cpu")
    runtime.set_device(start + index)
    return torch.device(kind, start + index)


def _best_kind(count: int) -> str:
    if torch.cuda.is_available():
        complaint = _too_old(range(min(count, torch.cuda.device_count())))
        if not complaint:
            return "cuda"
        log.warning("The GPU is not used. %s", complaint)
    return "xpu" if torch.xpu.is_available() else "cpu"


def _too_old(cards: range) -> str | None:
    """PyTorch calls a card available even if it has no code for it, as its CUDA 13 build has none before
    sm_75. Each process looks at the cards of all, so that they come to the same choice."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    for card in cards:
        major, minor = torch.cuda.get_device_capability(card)
        if built and 10 * major + minor < min(built):
            return (
                f"{torch.cuda.get_device_name(card)} is sm_{major}{minor}, and PyTorch {torch.__version__} "
                f"needs sm_{min(built)} or newer; install its CUDA 12.6 build, or choose another card with "
                "CUDA_VISIBLE_DEVICES"
            )
    return None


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


def has_arithmetic(dtype: torch.dtype, device: torch.device) -> bool:
    if device == CPU:
        return multiplies_natively(dtype)
    runtime = torch.get_device_module(device)
    return dtype != torch.bfloat16 or runtime.is_bf16_supported(including_emulation=False)


def is_broken(device: torch.device) -> bool:
    """After a fault in a kernel, every later call in the process fails. Running out of memory is not one."""
    try:
        torch.zeros(1, device=device).item()
    except torch.OutOfMemoryError:
        return False
    except Exception:
        return True
    return False


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device == CPU:
        return tensor
    # A copy from ordinary memory would first wait for all the work in the queue.
    return (tensor.pin_memory() if device.type in _ACCELERATORS else tensor).to(device, non_blocking=True)


def upload_padded(arrays: Sequence[NDArray[np.float32]], width: int, device: torch.device) -> Tensor:
    """A row for each array, filled up with zeros. Only the arrays' own values travel."""
    rows = torch.zeros(len(arrays), width, dtype=torch.float32, device=device)
    for row, array in zip(rows, arrays, strict=True):
        staged = torch.empty(len(array), dtype=torch.float32, pin_memory=device.type in _ACCELERATORS)
        staged.numpy()[:] = array
        row[: len(array)].copy_(staged, non_blocking=True)
    return rows


def indices(values: ArrayLike, device: torch.device) -> Tensor:
    # Several times faster than torch.tensor.
    return upload(torch.from_numpy(np.array(values, np.int64)), device)


class Download:
    """Tensors on their way to main memory. Work that is queued after them does not hold them up."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors, self._arrival = tensors, None
        if device != CPU:
            self._tensors = [tensor.to(CPU, non_blocking=True) for tensor in tensors]
            self._arrival = torch.get_device_module(device).Event()
            self._arrival.record()

    def wait(self) -> list[Tensor]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensors
