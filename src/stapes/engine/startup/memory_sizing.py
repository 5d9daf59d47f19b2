"""Sizing a decoder's pool, batch and steps to the memory and the cores that there are."""

import logging
from dataclasses import replace

import torch

from stapes.config.engine import DEFAULT_GPU_SHARE, EngineSettings
from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.startup.placement import Placement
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

# The shortest --max-model-len. The warm-up needs a few positions.
_MIN_MODEL_LEN = 8

# The default step. A larger one is more efficient, and a smaller one keeps streams more even.
_CPU_SEQUENCES, _CPU_TOKENS_PER_STEP = 64, 512
_GPU_SEQUENCES, _GPU_TOKENS_PER_STEP, _GPU_ENCODER_ROWS_PER_STEP = 256, 8192, 12000
# The encoder rows of a step, for each thread. A language model's steps read all of its weights, so it pays
# to fill its batches sooner.
_WHISPER_ROWS_PER_THREAD, _LANGUAGE_MODEL_ROWS_PER_THREAD = 128, 256
# Each drafted token takes a row of logits, so a GPU's large steps may not consist of them alone.
_GPU_DRAFTED_TOKENS = 512

# The default pool on a CPU takes at most this share of the memory; the rest is for weights and activations.
_CPU_POOL_SHARE = 1 / 4
# Beyond this many full windows per thread, a larger batch no longer decodes faster.
_WINDOWS_PER_THREAD = 2
# The positions of a window of speech with its prompt and text, in a model whose audio takes positions.
_USUAL_POSITIONS = 384
# The shared prefixes that a CPU's pool keeps after use. Unlike free pages, they hold on to their memory.
_IDLE_PREFIX_BYTES = 512 << 20
# Left free for the graphs, and for what a GPU's libraries take outside PyTorch's allocator: this many bytes,
# or this share of a small GPU.
_GPU_RESERVE_BYTES, _GPU_RESERVE_SHARE = 1 << 30, 1 / 16
# A GPU's heaviest step is measured on a pool of its memory over this. The step needs the rest.
_TRIAL_POOL_DIVISOR = 3
# The encoder cache: this many bytes, or this share of the room for the pool if that is less. A full window
# of whisper-large takes 9.6 MB with its samples, so it holds the five windows that two threads decode.
_ENCODER_CACHE_BYTES, _ENCODER_CACHE_SHARE = 64 << 20, 1 / 64


def requested_length(settings: EngineSettings, spec: DecoderSpec) -> int:
    """The positions of a sequence, by --max-model-len or else by the model."""
    length = settings.max_model_len or spec.max_positions
    if not _MIN_MODEL_LEN <= length <= spec.max_positions:
        raise StartupError(
            f"max_model_len must be from {_MIN_MODEL_LEN} to {spec.max_positions} for "
            f"{settings.model}, not {length}"
        )
    return length


def max_sequence_pages(spec: DecoderSpec, max_length: int) -> int:
    """The pages of a sequence of `max_length` with a full window of audio."""
    cross_rows = spec.audio_rows(spec.window_samples, fold=False) if spec.cross_attention else 0
    return pages_for(cross_rows) + pages_for(max_length)


def size_engine(
    settings: EngineSettings, spec: DecoderSpec, model: Model, dtype: torch.dtype, placement: Placement
) -> tuple[Limits, int]:
    """The scheduler's limits, and the most positions that a sequence may have. All ranks get the same."""
    limits, page_bytes = _step_limits(settings, spec, placement), model.cache_shape.page_bytes(dtype)
    on_cpu = placement.device == CPU
    if on_cpu:
        room = memory_limit() // settings.processes
    else:
        page_bytes += model.cache_shape.extra_page_bytes
        room = _measure_room(settings, spec, model, dtype, placement, limits)
    max_pages = min(placement.group.all_gather_objects(room // page_bytes))
    # The ranks' pages differ in size if their alignment heads do, so all reckon with the largest.
    page_bytes = max(placement.group.all_gather_objects(page_bytes))

    encoder_bytes = 0
    if spec.window_samples:
        encoder_bytes = min(_ENCODER_CACHE_BYTES, int(_ENCODER_CACHE_SHARE * max_pages * page_bytes))
    if settings.kv_cache_memory_bytes is not None:
        pages = settings.kv_cache_memory_bytes // page_bytes
    else:
        pages = int(_CPU_POOL_SHARE * max_pages) if on_cpu else max_pages

    length = _length_that_fits(settings, spec, pages)
    min_pages = max_sequence_pages(spec, length)
    if min_pages > max_pages:
        remedy = "" if on_cpu else "; raise --gpu-memory-utilization or lower --max-num-seqs"
        raise StartupError(f"a max_model_len of {length} needs more memory than there is{remedy}")
    if settings.kv_cache_memory_bytes is None:
        if on_cpu:
            pages = min(pages, _useful_cpu_pages(spec, limits, placement, min_pages))
        else:
            pages -= encoder_bytes // page_bytes
        pages = max(pages, min_pages)
    elif not min_pages <= pages <= max_pages:
        raise StartupError(
            f"kv_cache_memory_bytes (or VLLM_CPU_KVCACHE_SPACE) must be from {min_pages * page_bytes}, "
            f"which holds one sequence, to {max_pages * page_bytes}, which is all the memory there is"
        )
    limits = replace(
        limits,
        pages=pages,
        idle_pages=_IDLE_PREFIX_BYTES // page_bytes if on_cpu else pages,
        encoder_cache_bytes=min(encoder_bytes, (max_pages - pages) * page_bytes),
    )
    return limits, length


def _length_that_fits(settings: EngineSettings, spec: DecoderSpec, pages: int) -> int:
    """A language model's length is cut to what the pool holds, unless the caller has named one."""
    length, capacity = requested_length(settings, spec), max(pages, 1) * PAGE_TOKENS
    if settings.max_model_len is not None or spec.cross_attention or capacity >= length:
        return length
    log.info(
        "The cache holds %d of the model's %d positions; --max-model-len asks for more", capacity, length
    )
    return capacity


def _useful_cpu_pages(spec: DecoderSpec, limits: Limits, placement: Placement, sequence_pages: int) -> int:
    """The size beyond which a pool gains nothing on a CPU."""
    if not spec.cross_attention:
        return pages_for(_USUAL_POSITIONS) * limits.max_sequences
    threads = max(sum(placement.group.all_gather_objects(placement.threads)), 2)
    return sequence_pages * min(limits.max_sequences, _WINDOWS_PER_THREAD * threads + 1)


def _step_limits(settings: EngineSettings, spec: DecoderSpec, placement: Placement) -> Limits:
    """The limits that do not depend on memory. The pool is still empty."""
    if placement.device == CPU:
        per_thread = _WHISPER_ROWS_PER_THREAD if spec.cross_attention else _LANGUAGE_MODEL_ROWS_PER_THREAD
        sequences, tokens = _CPU_SEQUENCES, _CPU_TOKENS_PER_STEP
        encoder_rows = per_thread * sum(placement.group.all_gather_objects(placement.threads))
    else:
        sequences, tokens, encoder_rows = _GPU_SEQUENCES, _GPU_TOKENS_PER_STEP, _GPU_ENCODER_ROWS_PER_STEP
    sequences = settings.max_num_seqs or sequences
    tokens = settings.max_num_batched_tokens or max(tokens, sequences)
    return Limits(
        pages=0,
        max_sequences=sequences,
        tokens_per_step=tokens,
        encoder_rows_per_step=encoder_rows,
        prefix_caching=settings.enable_prefix_caching,
        pauses_less_urgent=placement.device == CPU,
        draft_tokens_per_step=tokens if placement.device == CPU else _GPU_DRAFTED_TOKENS,
    )


def _measure_room(
    settings: EngineSettings,
    spec: DecoderSpec,
    model: Model,
    dtype: torch.dtype,
    placement: Placement,
    limits: Limits,
) -> int:
    """The bytes of a GPU that are left beside the weights and the heaviest step.

    That step is measured by running it on a trial pool.
    """
    runtime, shape = torch.get_device_module(placement.device), model.cache_shape
    page_bytes = shape.page_bytes(dtype) + shape.extra_page_bytes
    window = spec.audio_rows(spec.window_samples, fold=False) if spec.window_samples else 0
    length = min(requested_length(settings, spec), max(limits.tokens_per_step, window) + PAGE_TOKENS)
    runtime.empty_cache()
    share = settings.gpu_memory_utilization or DEFAULT_GPU_SHARE
    # Another engine may be starting on this GPU, so the trial too stays within the share.
    pages = _unused_bytes(placement.device, share) // _TRIAL_POOL_DIVISOR // page_bytes
    pages = min(pages, limits.max_sequences * max_sequence_pages(spec, length))
    pages = min(placement.group.all_gather_objects(pages))
    if not spec.cross_attention:
        length = max(min(length, pages * PAGE_TOKENS), _MIN_MODEL_LEN)
    pages = max(pages, max_sequence_pages(spec, length))

    cache = PagedCache(shape, pages, dtype, placement.device)
    runtime.reset_peak_memory_stats()
    before = runtime.memory_reserved()
    stepper = DecoderStepper(
        spec,
        ModelRunner(model, cache),
        replace(limits, pages=pages, prefix_caching=False),
        length,
        on_error=fail_startup,
    )
    run_trial(stepper, heaviest_requests(spec, length, limits))
    step_bytes = runtime.max_memory_reserved() - before
    del stepper, cache
    runtime.empty_cache()

    reserve = min(_GPU_RESERVE_BYTES, int(_GPU_RESERVE_SHARE * runtime.mem_get_info()[1]))
    return max(_unused_bytes(placement.device, share) - step_bytes - reserve, 0)


def _unused_bytes(device: torch.device, share: float) -> int:
    """How much more of a GPU's memory is both free and within this process's share."""
    runtime = torch.get_device_module(device)
    free, total = runtime.mem_get_info()
    return max(int(min(free, share * total - runtime.memory_reserved())), 0)
