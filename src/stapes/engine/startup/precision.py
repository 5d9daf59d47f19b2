"""Choosing a model's precision and folding: the fastest that the settings allow and the self-check passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import torch

from stapes.config.engine import EngineSettings
from stapes.engine.startup import self_check
from stapes.engine.startup.placement import Placement
from stapes.errors import StartupError
from stapes.models.checkpoint import Checkpoint, DummyCheckpoint, StoredCheckpoint
from stapes.models.interfaces import CheckedFamily, is_decoder
from stapes.ops.backend import Backend, Precision
from stapes.ops.cpu.weight_store import discard_cached_weights
from stapes.ops.devices import CPU, has_arithmetic
from stapes.ops.group import Group
from stapes.utils.native import chosen_kernels
from stapes.utils.resources import memory_limit

log = logging.getLogger(__name__)

_PROCESS_BYTES = 300 << 20  # Python and PyTorch take at least this.

_INT8 = Precision(torch.float16, int8=True)

Model = TypeVar("Model")
# A kind's self-check. It is given the model in int8, unless the device has no such precision.
Measure = Callable[[Checkpoint, Model | None, torch.device, Group], self_check.Divergences]


@dataclass(frozen=True)
class ChosenModel(Generic[Model]):
    model: Model
    ops: Backend
    fold: bool
    cache_dtype: torch.dtype
    fingerprint: str | None  # of the weights, unless they are random or nothing depends on it
    is_checked: bool  # whether the settings left anything to the self-check


class _Variant(NamedTuple):
    int8: bool
    fold: bool

    def divergence(self, verdict: self_check.Divergences) -> float:
        return verdict.of(int8=self.int8, fold=self.fold)


def resolve_precision(
    family: CheckedFamily, device: torch.device, settings: EngineSettings
) -> EngineSettings:
    """The settings with a dtype and a folding that this family can have on this device."""
    if not family.folds and settings.fold == "on":
        raise StartupError(f"{settings.model} does not pad its audio, so there is nothing to fold")
    dtype = settings.dtype
    if dtype == "auto" and device != CPU:
        # Whisper was trained in float16. The other models' activations may pass its range.
        dtype = "float16" if is_decoder(family) and family.spec.cross_attention else "bfloat16"
    if family.overflows_float16 and dtype == "float16" and settings.quantization != "int8":
        log.warning("%s overflows in float16, so it runs in bfloat16", settings.model)
        dtype = "bfloat16"
    if dtype == "bfloat16" and device != CPU and not has_arithmetic(torch.bfloat16, device):
        log.warning("This GPU has no bfloat16, so %s runs in float32", settings.model)
        dtype = "float32"
    return replace(settings, dtype=dtype, fold=settings.fold if family.folds else "off")


def choose_model(
    settings: EngineSettings,
    family: CheckedFamily,
    placement: Placement,
    make_backend: Callable[..., Backend],
    build_model: Callable[[Checkpoint, Backend], Model],
    measure: Measure[Model],
) -> ChosenModel[Model]:
    """Build the fastest variant of the model that may be used."""
    checkpoint = DummyCheckpoint(placement.device) if settings.load_format == "dummy" else family.checkpoint()
    stored = checkpoint if isinstance(checkpoint, StoredCheckpoint) else None

    if stored and placement.device == CPU:
        _check_least_memory(settings, stored)

    @cache
    def build(precision: Precision) -> tuple[Model, Backend]:
        ops = make_backend(precision, sources=stored.states if stored else ())
        return build_model(checkpoint, ops), ops

    variants = _allowed_variants(settings)
    chosen = variants[0]
    is_checked = len(variants) > 1
    fingerprint = stored.fingerprint() if stored and (is_checked or chosen.fold) else None
    if stored and fingerprint and is_checked:
        verdict = _get_verdict(family, stored, fingerprint, placement, lambda: build(_INT8)[0], measure)
        chosen = next((v for v in variants if v.divergence(verdict) <= self_check.TOLERANCE), variants[-1])
        _log_verdict(verdict, variants[0], chosen)
        int8_failed = verdict.of(int8=True, fold=chosen.fold) > self_check.TOLERANCE
        if int8_failed and not chosen.int8 and placement.device == CPU:
            # The self-check wrote them, and no start will use them.
            discard_cached_weights(stored.states)
        if _precision(settings, chosen.int8) != _INT8:
            build.cache_clear()
    precision = _precision(settings, chosen.int8)
    if stored and not chosen.int8 and placement.device == CPU:
        _check_memory(settings, stored, precision.dtype)
    cache_dtype = precision.dtype
    if chosen.int8 and settings.dtype == "auto":
        cache_dtype = self_check.int8_cache_dtype(family)
    return ChosenModel(*build(precision), chosen.fold, cache_dtype, fingerprint, is_checked)


def _allowed_variants(settings: EngineSettings) -> list[_Variant]:
    """The variants that the settings allow, the fastest first. Folding gains more than int8."""
    # The reference back end's int8 is only a twin for testing: it is slower than float32.
    automatic_int8 = settings.dtype == "auto" and chosen_kernels() is not None
    int8_options = {"int8": [True], "none": [False], "auto": [True, False] if automatic_int8 else [False]}
    fold_options = {"on": [True], "off": [False], "auto": [True, False]}
    return [
        _Variant(int8, fold)
        for fold in fold_options[settings.fold]
        for int8 in int8_options[settings.quantization]
    ]


def _precision(settings: EngineSettings, int8: bool) -> Precision:
    automatic = "float16" if int8 else "float32"
    return Precision(getattr(torch, automatic if settings.dtype == "auto" else settings.dtype), int8)


def _check_least_memory(settings: EngineSettings, checkpoint: StoredCheckpoint) -> None:
    """Refuse a model that cannot fit even in int8. A process that is killed for it could not say why."""
    if sum(state.size for state in checkpoint.states) + _PROCESS_BYTES <= memory_limit():
        return  # Counting the values would add a tenth of a second to every start.
    needed = checkpoint.values() + _PROCESS_BYTES
    if needed > memory_limit():
        raise StartupError(
            f"{settings.model} needs over {needed / 1e9:.1f} GB of memory, and there are "
            f"{memory_limit() / 1e9:.1f}; allow it more, or choose a smaller model, such as base"
        )


def _check_memory(settings: EngineSettings, checkpoint: StoredCheckpoint, dtype: torch.dtype) -> None:
    """Refuse unquantised weights that cannot fit, rather than be killed while loading them."""
    # The native kernels keep a decoder, which is most of a large model, in its own type.
    stays_narrow = chosen_kernels() is not None or has_arithmetic(dtype, CPU)
    value_bytes = (dtype if stays_narrow else torch.float32).itemsize
    needed = checkpoint.values() * value_bytes * settings.data_parallel_size
    if needed > memory_limit():
        raise StartupError(
            f"{settings.model} needs {needed / 1e9:.1f} GB unquantised, and there are "
            f"{memory_limit() / 1e9:.1f}; use --quantization int8"
        )


def _get_verdict(
    family: CheckedFamily,
    checkpoint: StoredCheckpoint,
    fingerprint: str,
    placement: Placement,
    quantised: Callable[[], Model],
    measure: Measure[Model],
) -> self_check.Divergences:
    """The checkpoint's verdict: shipped, cached, or else measured now. All ranks get the first one's."""
    key = self_check.verdict_key(fingerprint)
    if verdict := self_check.shipped(key, family, self_check.Divergences):
        return verdict
    cache = self_check.VerdictCache(key, family, self_check.Divergences)
    # What is measured on one whole model on a CPU vouches for shards and GPUs, but not the other way round.
    kernels = chosen_kernels()
    cpu_setup = setup = kernels.name if kernels else "reference"
    old_suffix = ""  # of the file's name in format 2
    if placement.device != CPU:
        setup, old_suffix = f"{placement.device.type}, {placement.group.size} ranks", "-unquantised"
    elif placement.group.size > 1:
        setup, old_suffix = f"{cpu_setup}, {placement.group.size} ranks", f"-{placement.group.size}-ranks"
    cached = cache.load(cpu_setup) or cache.load(setup)
    cached = cached or cache.migrate("", cpu_setup) or cache.migrate(old_suffix, setup)
    verdict, *_ = placement.group.all_gather_objects(cached)
    if verdict is None:
        log.info(
            "Checking the approximations against this checkpoint's exact output. This happens once, and "
            "can take minutes for a large model"
        )
        model = quantised() if placement.device == CPU else None
        verdict = measure(checkpoint, model, placement.device, placement.group)
        verdict, *_ = placement.group.all_gather_objects(verdict)
        cache.save(setup, verdict)
    return verdict


def _log_verdict(verdict: self_check.Divergences, fastest: _Variant, chosen: _Variant) -> None:
    measured = f"divergence {fastest.divergence(verdict):.4f}, limit {self_check.TOLERANCE}"
    if chosen == fastest:
        log.info("Self-check passed (%s)", measured)
        return
    dropped = []
    if fastest.int8 and not chosen.int8:
        dropped.append("int8 (--quantization int8 forces it)")
    if fastest.fold and not chosen.fold:
        dropped.append("folding (--fold on forces it)")
    log.warning("Self-check failed (%s), so this checkpoint runs without %s", measured, " or ".join(dropped))
