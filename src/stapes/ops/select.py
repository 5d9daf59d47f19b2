"""Choosing a back end and an instruction set for this machine."""

import logging
import os
from functools import cache
from typing import TYPE_CHECKING

import torch

from stapes.errors import StartupError
from stapes.ops.backend import Backend, Precision
from stapes.ops.cpu_features import onednn_multiplies_int8
from stapes.ops.reference import ReferenceBackend

if TYPE_CHECKING:
    from stapes.ops._native import Kernels


log = logging.getLogger(__name__)


@cache
def native_kernels() -> dict[str, "Kernels"]:
    """The instruction sets that can run here, fastest first. Empty if the kernels were not built."""
    try:
        from stapes.ops._native import share_threads_with, supported_kernels
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError):
            log.warning("The native kernels cannot be loaded: %s", error)
        return {}
    if not share_threads_with(torch._C.__file__):
        log.warning("This PyTorch has no OpenMP runtime to share, so the native kernels run on one thread")
    return {kernels.name: kernels for kernels in supported_kernels()}


def make_backend(precision: Precision) -> Backend:
    available = native_kernels()
    forced = os.environ.get("STAPES_ISA", "").strip().lower()
    if forced and forced not in (choices := [*available, "reference"]):
        raise StartupError(f"STAPES_ISA={forced} cannot run here; choose from {', '.join(choices)}")
    if forced == "reference" or not available:
        return ReferenceBackend(precision)

    from stapes.ops.cpu import CpuBackend

    kernels = available[forced or next(iter(available))]
    # oneDNN picks its own instructions, so it stays out when the user has named a set.
    return CpuBackend(precision, kernels, try_onednn=not forced and onednn_multiplies_int8())
