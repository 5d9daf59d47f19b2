"""Choosing a back end for this machine."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

import torch

from stapes.ops.backend import Backend, Precision
from stapes.ops.devices import CPU, has_matrix_units
from stapes.ops.group import SINGLE_RANK, Group
from stapes.ops.reference import FloatLayer, ReferenceBackend, float_layer
from stapes.ops.torch_compat import extension_path
from stapes.ops.traced import TracedKernels
from stapes.utils.files import FileState
from stapes.utils.native import chosen_kernels, forced_isa

if TYPE_CHECKING:
    from stapes._native import Kernels

log = logging.getLogger(__name__)

_MIN_TRITON_CAPABILITY = (8, 0)  # Ampere
_MAX_ERROR_CHARACTERS = 200


@cache
def share_threads() -> None:
    """Have the native kernels run on PyTorch's threads."""
    from stapes._native import share_threads_with

    if not share_threads_with(extension_path()):
        log.warning("This PyTorch has no OpenMP runtime to share, so the native kernels run on one thread")


def has_triton_kernels(device: torch.device) -> bool:
    """Whether the CUDA back end can run on this device."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        is_nvidia
        and find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY
        and _can_launch_triton(device)
    )


@cache
def _can_launch_triton(device: torch.device) -> bool:
    """Try one kernel. Triton builds a C extension for its first launch, so being installed is not enough."""
    row = torch.zeros(1, 2, device=device)
    try:
        from stapes.ops.cuda.backend import CudaBackend

        CudaBackend(Precision(), device).gated_silu(row)
    except Exception as error:  # Triton raises many kinds.
        log.warning(
            "Triton cannot launch a kernel (%s). It needs a C compiler and Python's headers, as from "
            "`apt-get install gcc python3-dev`",
            str(error).partition("\n")[0][:_MAX_ERROR_CHARACTERS],
        )
        return False
    return True


def make_backend(
    precision: Precision,
    device: torch.device = CPU,
    group: Group = SINGLE_RANK,
    float_layer: FloatLayer = float_layer,
    *,
    traced: bool = False,
    sources: Sequence[FileState] = (),
) -> Backend:
    """Choose Triton on an NVIDIA GPU, the native kernels on a CPU, and plain PyTorch otherwise.

    Int8 layers and constants are cached on disk if `sources`, the files of their checkpoint, are given.
    """
    if has_triton_kernels(device):
        from stapes.ops.cuda.backend import CudaBackend

        return CudaBackend(precision, device, group, float_layer)
    kernels = chosen_kernels() if device == CPU else None
    if kernels is None:
        return ReferenceBackend(precision, device, group, float_layer)

    from stapes.ops.cpu.backend import CpuBackend
    from stapes.ops.cpu.weight_cache import WeightCache

    share_threads()
    if traced:
        kernels = cast("Kernels", TracedKernels(kernels))
    weight_cache = None
    if sources and _is_weight_cache_enabled():
        weight_cache = WeightCache(sources, f"{kernels.name} rank {group.rank} of {group.size}")
    # oneDNN picks its own instructions, so it is not used when the user has named an instruction set.
    try_onednn = not forced_isa() and has_matrix_units(torch.int8)
    return CpuBackend(precision, kernels, group, float_layer, try_onednn=try_onednn, cache=weight_cache)


def _is_weight_cache_enabled() -> bool:
    return os.environ.get("STAPES_CACHE_WEIGHTS", "").strip().lower() not in ("0", "false", "no", "off")
