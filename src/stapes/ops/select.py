"""Choosing a back end for this machine."""

import logging
from functools import cache
from typing import TYPE_CHECKING, cast

import torch

from stapes.native import chosen_kernels, forced_isa
from stapes.ops.backend import Backend, Precision
from stapes.ops.cpu_features import onednn_multiplies_int8
from stapes.ops.reference import ReferenceBackend
from stapes.ops.traced import TracedKernels

if TYPE_CHECKING:
    from stapes._native import Kernels

log = logging.getLogger(__name__)


@cache
def share_threads() -> None:
    """Have the native kernels run on PyTorch's threads."""
    from stapes._native import share_threads_with

    if not share_threads_with(torch._C.__file__):
        log.warning("This PyTorch has no OpenMP runtime to share, so the native kernels run on one thread")


def make_backend(precision: Precision, *, traced: bool = False) -> Backend:
    kernels = chosen_kernels()
    if kernels is None:
        return ReferenceBackend(precision)

    from stapes.ops.cpu import CpuBackend

    share_threads()
    if traced:
        kernels = cast("Kernels", TracedKernels(kernels))
    # oneDNN picks its own instructions, so it stays out when the user has named a set.
    return CpuBackend(precision, kernels, try_onednn=not forced_isa() and onednn_multiplies_int8())
