"""The start-up of a next-token decoder: precision, self-check, memory sizing, compilation and graphs."""

import logging
from functools import partial

from stapes.engine.decoder.cuda_graphs import DecodeGraphs
from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.overlap import OverlappedStepper
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.messages import EngineInfo
from stapes.engine.startup import self_check
from stapes.engine.startup.calibration import build_model
from stapes.engine.startup.kinds import LoadedModel, StartupContext
from stapes.engine.startup.memory_sizing import max_sequence_pages, requested_length, size_engine
from stapes.engine.startup.padding_check import fix_padding
from stapes.engine.startup.precision import choose_model, resolve_precision
from stapes.engine.startup.warmup import short_request
from stapes.engine.stepper import run_trial
from stapes.errors import StartupError
from stapes.models.interfaces import DecoderFamily
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU
from stapes.ops.reference import float_layer
from stapes.ops.select import has_triton_kernels, make_backend
from stapes.utils.heap import keep_freed_memory, return_freed_memory

log = logging.getLogger(__name__)

# The freed activations that the allocator keeps for the next step. More saves page faults and holds memory.
_KEPT_ACTIVATION_BYTES = 128 << 20
# How much of the paged cache a server touches at start-up, so that its first burst has no page faults there.
_TOUCHED_CACHE_BYTES = 384 << 20


def load_decoder(family: DecoderFamily, context: StartupContext) -> LoadedModel:
    """The `KindLoader` of decoders."""
    placement, spec = context.placement, family.spec
    settings = resolve_precision(family, placement.device, context.settings)
    setups = placement.group.all_gather_objects((settings.dtype, has_triton_kernels(placement.device)))
    if len(set(setups)) > 1:
        raise StartupError("the ranks' GPUs are of kinds too different; choose with CUDA_VISIBLE_DEVICES")
    requested_length(settings, spec)  # A mistake should not have to wait for the weights.

    compilation, compiled_layer = settings.compilation_config, None
    if compilation.inductor is not None and not settings.enforce_eager:
        from stapes.ops.compiled import CompiledLayer  # Importing the compiler takes seconds.

        compiled_layer = CompiledLayer(compilation.inductor)
    backend = partial(
        make_backend,
        device=placement.device,
        group=placement.group,
        float_layer=compiled_layer or float_layer,
        traced=settings.profiler_config is not None,
    )
    chosen = choose_model(
        settings,
        family,
        placement,
        backend,
        partial(build_model, family),
        partial(self_check.measure, family),
    )
    model, ops = chosen.model, chosen.ops
    if ops.precision.int8:
        compiled_layer = None
    if compiled_layer is not None:
        log.info("Compiling the layers, which can take a minute; --enforce-eager leaves that out")
    constant_layers = fix_padding(family, chosen)
    limits, max_length = size_engine(settings, spec, model, chosen.cache_dtype, placement)

    has_graphs = ops.name == "cuda" and compilation.graphs and not settings.enforce_eager
    pages = limits.pages + 1 if has_graphs else limits.pages  # The graphs' padding writes to the last.
    cache = PagedCache(model.cache_shape, pages, chosen.cache_dtype, placement.device)
    forward = model.forward
    if has_graphs:
        forward = DecodeGraphs(model, spec, cache, limits.max_sequences, max_sequence_pages(spec, max_length))
    runner = ModelRunner(model, cache, forward)
    stepper_type = DecoderStepper if placement.device == CPU else OverlappedStepper
    stepper = stepper_type(spec, runner, limits, max_length, context.shared_state, context.on_error)

    warmup = short_request(spec, max_length)
    if compiled_layer is not None:
        run_trial(stepper, [warmup, warmup])  # Single rows are not compiled.
        compiled_layer.freeze()
    return_freed_memory()
    keep_freed_memory(_KEPT_ACTIVATION_BYTES)
    if context.serving and placement.device == CPU:
        cache.touch(_TOUCHED_CACHE_BYTES // settings.tensor_parallel_size)
    if family.folds and settings.fold == "off":
        log.info("--fold auto would be faster")
    info = EngineInfo(
        backend=ops.name,
        isa=ops.isa,
        dtype=str(ops.precision.dtype).removeprefix("torch."),
        kv_cache_dtype=str(chosen.cache_dtype).removeprefix("torch."),
        quantization="int8" if ops.precision.int8 else "none",
        fold=chosen.fold,
        constant_layers=constant_layers,
        threads=placement.threads,
        max_model_len=max_length,
        max_num_seqs=limits.max_sequences,
        device=placement.device.type,
        compiled=compiled_layer is not None,
        graphs=has_graphs,
        tensor_parallel_size=settings.tensor_parallel_size,
        data_parallel_size=settings.data_parallel_size,
    )
    return LoadedModel(stepper, info, (warmup,))
