"""How large the pool, the batch and a step are."""

import logging
from dataclasses import replace

import torch

from stapes.config.engine import EngineSettings
from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.startup.placement import Place
from stapes.engine.startup.warmup import heaviest_requests
from stapes.engine.stepper import fail_startup, run_trial
from stapes.errors import StartupError
from stapes.models.interfaces import DecoderSpec
from stapes.models.model import Model
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU
from stapes.ops.pages import PAGE_TOKENS, pages_for
from stapes.utils.resources import memory_limit

log = logging.getLogger(__name__)

_SHORTEST_MODEL_LEN = 8
# A window of speech with its prompt and text, in a model whose audio takes positions.
_USUAL_POSITIONS = 384
_IDLE_PREFIX_BYTES = 1 << 29
_GPU_SHARE = 0.92
_GPU_DRAFTED_TOKENS = 512
# For the graphs, and for what a GPU's libraries take outside PyTorch's allocator.
_GPU_RESERVE_BYTES = 1 << 30


def wanted_length(settings: EngineSettings, spec: DecoderSpec) -> int:
    length = settings.max_model_len or spec.max_positions
    if not _SHORTEST_MODEL_LEN <= length <= spec.max_positions:
        raise StartupError(
            f"max_model_len must be from {_SHORTEST_MODEL_LEN} to {spec.max_positions} for "
            f"{settings.model}, not {length}"
        )
    return length


def longest_pages(spec: DecoderSpec, max_length: int) -> int:
    cross_rows = spec.audio_rows(spec.window_samples, fold=False) if spec.cross_attention else 0
    return pages_for(cross_rows) + pages_for(max_length)


def size_engine(
    settings: EngineSettings, spec: DecoderSpec, model: Model, dtype: torch.dtype, place: Place
) -> tuple[Limits, int]:
    """With the most positions that a sequence may have. All ranks get the same."""
    limits, length = _step_limits(settings, spec, place), wanted_length(settings, spec)
    page_bytes = model.cache_shape.page_bytes(dtype)
    if place.device == CPU:
        most = memory_limit() // settings.processes // page_bytes
        usual = most // 4
    else:
        page_bytes += model.cache_shape.side_bytes
        usual = most = _measure_room(settings, spec, model, dtype, place, limits) // page_bytes
    given = settings.kv_cache_memory_bytes and settings.kv_cache_memory_bytes // page_bytes
    least, usual, most = (
        min(place.group.everyones(n)) for n in (usual if given is None else given, usual, most)
    )

    if settings.max_model_len is None and not spec.cross_attention and max(least, 1) < pages_for(length):
        held = max(least, 1) * PAGE_TOKENS
        log.info(
            "The cache holds %d of the model's %d positions; --max-model-len asks for more", held, length
        )
        length = held
    longest = longest_pages(spec, length)
    if longest > most:
        remedy = "" if place.device == CPU else "; raise --gpu-memory-utilization or lower --max-num-seqs"
        raise StartupError(f"a max_model_len of {length} needs more memory than there is{remedy}")
    if given is not None and not longest <= least <= most:
        raise StartupError(
            f"kv_cache_memory_bytes (or VLLM_CPU_KVCACHE_SPACE) must be from {longest * page_bytes}, "
            f"which holds one sequence, to {most * page_bytes}, which is all the memory there is"
        )
    if place.device != CPU:
        return replace(limits, pages=least, idle_pages=least), length
    if given is None:
        # Beyond a few full windows per core, a larger batch no longer decodes faster.
        wanted = longest * min(
            limits.max_sequences, 2 * max(sum(place.group.everyones(place.threads)), 2) + 1
        )
        if not spec.cross_attention:
            wanted = pages_for(_USUAL_POSITIONS) * limits.max_sequences
        least = max(longest, min(wanted, usual))
    return replace(limits, pages=least, idle_pages=_IDLE_PREFIX_BYTES // page_bytes), length


def _step_limits(settings: EngineSettings, spec: DecoderSpec, place: Place) -> Limits:
    if place.device == CPU:
        # A language model's steps read all of its weights, so it pays to fill its batches sooner.
        per_thread = 128 if spec.cross_attention else 256
        sequences, tokens, encoder_rows = 64, 512, per_thread * sum(place.group.everyones(place.threads))
    else:
        sequences, tokens, encoder_rows = 256, 8192, 12000
    sequences = settings.max_num_seqs or sequences
    tokens = settings.max_num_batched_tokens or max(tokens, sequences)
    drafted = tokens if place.device == CPU else _GPU_DRAFTED_TOKENS
    return Limits(0, sequences, tokens, encoder_rows, 0, settings.enable_prefix_caching, drafted)


def _measure_room(
    settings: EngineSettings,
    spec: DecoderSpec,
    model: Model,
    dtype: torch.dtype,
    place: Place,
    limits: Limits,
) -> int:
    """The bytes of a GPU that are left beside the weights and the heaviest step."""
    runtime, shape = torch.get_device_module(place.device), model.cache_shape
    page_bytes = shape.page_bytes(dtype) + shape.side_bytes
    window = spec.audio_rows(spec.window_samples, fold=False) if spec.window_samples else 0
    length = min(wanted_length(settings, spec), max(limits.tokens_per_step, window) + PAGE_TOKENS)
    runtime.empty_cache()
    pages = min(place.group.everyones(runtime.mem_get_info()[0] // 3 // page_bytes))
    if not spec.cross_attention:
        length = max(min(length, pages * PAGE_TOKENS), _SHORTEST_MODEL_LEN)
    pages = max(pages, longest_pages(spec, length))

    cache = PagedCache(shape, pages, dtype, place.device)
    runtime.reset_peak_memory_stats()
    before = runtime.memory_reserved()
    engine = DecoderStepper(
        spec,
        ModelRunner(model, cache),
        replace(limits, pages=pages, shares_prefixes=False),
        length,
        on_error=fail_startup,
    )
    run_trial(engine, heaviest_requests(spec, length, limits))
    step = runtime.max_memory_reserved() - before
    del engine, cache
    runtime.empty_cache()

    free, total = runtime.mem_get_info()
    allowed = (settings.gpu_memory_utilization or _GPU_SHARE) * total - runtime.memory_reserved()
    return max(int(min(allowed, free) - step - min(_GPU_RESERVE_BYTES, total // 16)), 0)
