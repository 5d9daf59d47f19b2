"""Loading the native kernels, and choosing among their instruction sets."""

import logging
import os
from functools import cache
from typing import TYPE_CHECKING

from stapes.errors import StartupError

if TYPE_CHECKING:
    from stapes._native import Kernels

log = logging.getLogger(__name__)


@cache
def native_kernels() -> dict[str, "Kernels"]:
    """The instruction sets that can run here, fastest first. Empty if the kernels were not built."""
    try:
        from stapes._native import supported_kernels
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError):
            log.warning("The native kernels cannot be loaded: %s", error)
        return {}
    return {kernels.name: kernels for kernels in supported_kernels()}


def forced_isa() -> str:
    """The instruction set that STAPES_ISA names, or an empty string."""
    return os.environ.get("STAPES_ISA", "").strip().lower()


def chosen_kernels() -> "Kernels | None":
    """The kernels that STAPES_ISA names, or else the fastest. None means plain PyTorch and NumPy."""
    available, forced = native_kernels(), forced_isa()
    if forced and forced not in (choices := [*available, "reference"]):
        raise StartupError(f"STAPES_ISA={forced} cannot run here; choose from {', '.join(choices)}")
    return available.get(forced) if forced else next(iter(available.values()), None)
