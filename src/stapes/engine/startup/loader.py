"""From settings to a stepper that has run an inference. These steps are the same for every kind of model."""

import logging
import time
from dataclasses import replace
from typing import Any

import torch

from stapes.config.engine import EngineSettings
from stapes.engine.messages import EngineInfo
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.startup.decoder_loader import load_decoder
from stapes.engine.startup.kinds import StartupContext, loader_for, register_kind
from stapes.engine.startup.placement import Placement, claim_placement
from stapes.engine.startup.transducer_loader import load_transducer
from stapes.engine.stepper import FatalEngineError, Stepper, fail_startup, run_trial
from stapes.errors import StartupError
from stapes.models.interfaces import DECODER, TRANSDUCER
from stapes.models.registry import open_model
from stapes.ops.devices import CPU, is_broken
from stapes.utils.native import native_kernels

log = logging.getLogger(__name__)

register_kind(DECODER, load_decoder)
register_kind(TRANSDUCER, load_transducer)


class _ErrorPolicy:
    """An `ErrorHandler` that raises if an error in a step cannot be confined to one request."""

    def __init__(self, placement: Placement) -> None:
        self._device, self._ranks = placement.device, placement.group.size
        self.is_starting = True

    def __call__(self, error: Exception) -> None:
        if self.is_starting:
            fail_startup(error)
        # Ranks cannot know how far each other got, and a GPU's fault lasts as long as the process.
        if self._ranks > 1 or (self._device != CPU and is_broken(self._device)):
            raise FatalEngineError from error


def load_engine(
    settings: EngineSettings,
    placement: Placement | None = None,
    shared_state: SharedState | None = None,
    *,
    serving: bool = False,
) -> tuple[Stepper[Any], EngineInfo]:
    """Load the model as its kind prescribes, warm it up, and log how it runs."""
    placement, shared_state = placement or claim_placement(settings), shared_state or SharedState()
    settings, family = open_model(settings)
    on_error = _ErrorPolicy(placement)
    load = loader_for(family)
    try:
        loaded = load(family, StartupContext(settings, placement, shared_state, on_error, serving))
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{settings.model} does not fit the memory of {placement.device}; free some, or split the model "
            "with --tensor-parallel-size"
        ) from None
    started_at = time.monotonic()
    run_trial(loaded.stepper, loaded.warmup_requests)
    info = replace(loaded.info, warm_up_seconds=round(time.monotonic() - started_at, 3))
    on_error.is_starting = False
    shared_state.stats.clear()  # The warm-up is no caller's work.
    shared_state.set_running(())
    _log_setup(settings, info)
    _log_advice(settings, info)
    return loaded.stepper, info


def _log_setup(settings: EngineSettings, info: EngineInfo) -> None:
    facts = [
        f"{info.backend} back end" + (f" with {info.isa} kernels" if info.isa else ""),
    ]
    if info.quantization == "int8":
        facts.append(f"int8 with its KV cache in {info.kv_cache_dtype}" if info.kv_cache_dtype else "int8")
    else:
        facts.append(info.dtype)
    facts.append(f"folding {'on' if info.fold else 'off'}")
    if info.constant_layers:
        facts.append(f"constant padding in {info.constant_layers} layer{'s' * (info.constant_layers > 1)}")
    if info.compiled:
        facts.append("compiled")
    if info.graphs:
        facts.append("CUDA graphs")
    facts.append(f"{info.threads} threads" if info.device == "cpu" else f"on {info.device}")
    if info.tensor_parallel_size > 1:
        facts.append(f"{info.tensor_parallel_size} such ranks")
    if info.data_parallel_size > 1:
        facts.append(f"{info.data_parallel_size} such replicas")
    log.info("%s: %s", settings.model, ", ".join(facts))


def _log_advice(settings: EngineSettings, info: EngineInfo) -> None:
    """Name the settings that have no effect, and whatever would make the engine faster."""
    if settings.compilation_config.inductor is not None and not info.compiled:
        reason = "enforce_eager is given" if settings.enforce_eager else "int8 has its own kernels"
        log.info("compilation_config has no effect: %s", reason)
    if info.device == "cuda" and info.backend != "cuda":
        log.warning(
            "The GPU kernels need a working Triton and an NVIDIA GPU from Ampere on, so Stapes runs on plain "
            "PyTorch, much more slowly"
        )
    if info.device != "cpu":
        return
    if settings.gpu_memory_utilization is not None:
        log.info("gpu_memory_utilization has no effect: the model runs on the CPU")
    if not native_kernels():
        log.warning(
            "The native kernels are not installed, so Stapes runs on plain PyTorch, several times slower. "
            "Install a C++ compiler and Python's headers, then reinstall Stapes with pip's --no-cache-dir"
        )
    elif settings.quantization == "none" or (settings.dtype != "auto" and settings.quantization == "auto"):
        log.info("--quantization int8 would be faster")
