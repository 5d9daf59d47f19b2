"""From settings to an engine that has run an inference."""

import logging
import time
from functools import partial

import torch

from stapes.config.engine import EngineSettings
from stapes.engine.decoder.cuda_graphs import DecodeGraphs
from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.overlap import OverlappedStepper
from stapes.engine.decoder.stepper import Breakdown, DecoderStepper
from stapes.engine.messages import EngineInfo
from stapes.engine.startup.memory_sizing import longest_pages, size_engine, wanted_length
from stapes.engine.startup.placement import Place, take_place
from stapes.engine.startup.precision import choose_model, suited_to
from stapes.engine.startup.warmup import run_trial, short_request
from stapes.errors import StartupError
from stapes.models.interfaces import Family
from stapes.models.registry import open_model
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU, is_broken
from stapes.ops.reference import float_layer
from stapes.ops.select import has_triton_kernels, make_backend
from stapes.utils.heap import keep_freed_memory, return_freed_memory, touch_heap
from stapes.utils.native import native_kernels

log = logging.getLogger(__name__)

_KEPT_ACTIVATION_BYTES, _READY_CACHE_BYTES = 128 << 20, 384 << 20


def load_engine(
    settings: EngineSettings, place: Place | None = None, *, serving: bool = False
) -> tuple[DecoderStepper, EngineInfo]:
    """An engine that is `serving` pays for its first pages and activations now, to spare its first burst."""
    place = place or take_place(settings)
    settings, family = open_model(settings)
    settings = suited_to(family, place.device, settings)
    if len(set(place.group.everyones((settings.dtype, has_triton_kernels(place.device))))) > 1:
        raise StartupError("the ranks' GPUs are of kinds too different; choose with CUDA_VISIBLE_DEVICES")
    wanted_length(settings, family.spec)  # A mistake should not have to wait for the weights.
    try:
        engine, ready = _load(settings, family, place, serving)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{settings.model} does not fit the memory of {place.device}; free some, or split the model "
            "with --tensor-parallel-size"
        ) from None
    engine.on_error = partial(_end_if_unsound, place)
    _announce(settings, ready, family)
    return engine, ready


def _load(
    settings: EngineSettings, family: Family, place: Place, serving: bool
) -> tuple[DecoderStepper, EngineInfo]:
    spec, compilation, compiled = family.spec, settings.compilation_config, None
    if compilation.inductor is not None and not settings.enforce_eager:
        from stapes.ops.compiled import CompiledLayer  # Importing the compiler takes seconds.

        compiled = CompiledLayer(compilation.inductor)
    backend = partial(
        make_backend,
        device=place.device,
        group=place.group,
        float_layer=compiled or float_layer,
        traced=settings.profiler_config is not None,
    )
    model, ops, fold = choose_model(settings, family, place, backend)
    compiles = compiled is not None and not ops.precision.int8
    if compiles:
        log.info("Compiling the layers, which can take a minute; --enforce-eager leaves that out")
    has_graphs = ops.name == "cuda" and compilation.graphs and not settings.enforce_eager
    limits, max_length = size_engine(settings, spec, model, ops.precision.dtype, place)

    cache = PagedCache(model.cache_shape, limits.pages + has_graphs, ops.precision.dtype, place.device)
    forward = model.forward
    if has_graphs:
        forward = DecodeGraphs(model, spec, cache, limits.max_sequences, longest_pages(spec, max_length))
    runner = ModelRunner(model, cache, forward)
    engine = (DecoderStepper if place.device == CPU else OverlappedStepper)(spec, runner, limits, max_length)
    if compiled is not None and compiles:
        run_trial(engine, [short_request(spec, max_length)] * 2)  # Single rows are not compiled.
        compiled.freeze()
    return_freed_memory()
    keep_freed_memory(_KEPT_ACTIVATION_BYTES)
    if serving and place.device == CPU:
        cache.touch(_READY_CACHE_BYTES // settings.tensor_parallel_size)
        touch_heap(_KEPT_ACTIVATION_BYTES // 2)
    start = time.monotonic()
    run_trial(engine, [short_request(spec, max_length)])
    return engine, EngineInfo(
        backend=ops.name,
        isa=ops.isa,
        dtype=str(ops.precision.dtype).removeprefix("torch."),
        quantization="int8" if ops.precision.int8 else "none",
        fold=fold,
        threads=place.threads,
        max_model_len=max_length,
        max_num_seqs=limits.max_sequences,
        warm_up_seconds=round(time.monotonic() - start, 3),
        device=place.device.type,
        compiled=compiles,
        graphs=has_graphs,
        tensor_parallel_size=settings.tensor_parallel_size,
        data_parallel_size=settings.data_parallel_size,
    )


def _end_if_unsound(place: Place, error: Exception) -> None:
    """Ranks cannot know how far each other got, and a GPU's fault lasts as long as the process."""
    if place.group.size > 1 or (place.device != CPU and is_broken(place.device)):
        raise Breakdown from error


def _announce(settings: EngineSettings, ready: EngineInfo, family: Family) -> None:
    on_cpu = ready.device == "cpu"
    facts = [
        f"{ready.backend} back end" + (f" with {ready.isa} kernels" if ready.isa else ""),
        f"int8 with a {ready.dtype} cache" if ready.quantization == "int8" else ready.dtype,
        f"folding {'on' if ready.fold else 'off'}",
        *["compiled"] * ready.compiled,
        *["CUDA graphs"] * ready.graphs,
        f"{ready.threads} threads" if on_cpu else f"on {ready.device}",
    ]
    sizes = {"ranks": ready.tensor_parallel_size, "replicas": ready.data_parallel_size}
    facts += [f"{count} such {kind}" for kind, count in sizes.items() if count > 1]
    log.info("%s: %s", settings.model, ", ".join(facts))
    if settings.compilation_config.inductor is not None and not ready.compiled:
        reason = "enforce_eager is given" if settings.enforce_eager else "int8 has its own kernels"
        log.info("compilation_config has no effect: %s", reason)
    if family.folds and settings.fold == "off":
        log.info("--fold auto would be faster on clips under 30 s")
    if ready.device == "cuda" and ready.backend != "cuda":
        log.warning(
            "The GPU kernels need a working Triton and an NVIDIA GPU from Ampere on, so Stapes runs on plain "
            "PyTorch, much more slowly"
        )
    if not on_cpu:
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
