"""From settings to an engine that has run an inference."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from stapes.engine import selfcheck, verdicts
from stapes.engine.calibration import build_model
from stapes.engine.core import Engine
from stapes.engine.messages import Failure, Ready, Request
from stapes.engine.probe import probe_clips
from stapes.engine.runner import Runner
from stapes.engine.scheduler import Limits
from stapes.errors import StartupError
from stapes.models.checkpoint import DummyCheckpoint, StoredCheckpoint
from stapes.models.family import Family, ModelSpec
from stapes.models.files import ModelFiles
from stapes.models.model import Model
from stapes.models.prompt import Audio, Tokens
from stapes.models.registry import open_family
from stapes.native import native_kernels
from stapes.ops.backend import Backend, Precision
from stapes.ops.cache import PagedCache
from stapes.ops.cpu_features import multiplies_natively
from stapes.ops.memory import keep_freed_activations, return_freed_memory
from stapes.ops.pages import PAGE_TOKENS, pages_for
from stapes.ops.select import make_backend
from stapes.resources import default_threads, memory_limit
from stapes.settings import EngineSettings

log = logging.getLogger(__name__)

_SHORTEST_MODEL_LEN = 8
# A window of speech with its prompt and text, in a model whose audio takes positions.
_USUAL_POSITIONS = 384
_IDLE_PREFIX_BYTES = 1 << 29


def load_engine(settings: EngineSettings) -> tuple[Engine, Ready]:
    if settings.cores:
        os.sched_setaffinity(0, settings.cores)  # Of this thread, and so of those that it starts.
    threads = settings.threads or len(settings.cores) or default_threads()
    torch.set_num_threads(threads)
    family = open_family(ModelFiles(settings.model, settings.revision, settings.download_dir))
    settings = _suited_to(family, settings)
    max_length = settings.max_model_len or family.spec.max_positions
    if not _SHORTEST_MODEL_LEN <= max_length <= family.spec.max_positions:
        raise StartupError(
            f"max_model_len must be from {_SHORTEST_MODEL_LEN} to {family.spec.max_positions} for "
            f"{settings.model}, not {max_length}"
        )

    model, ops, fold = _choose_model(settings, family)
    page_bytes = model.cache_shape.page_bytes(ops.precision.dtype)
    if settings.max_model_len is None and not family.spec.cross_attention:
        max_length = _length_that_fits(settings, max_length, page_bytes)
    pages = _pool_pages(settings, family.spec, max_length, page_bytes, threads)
    runner = Runner(model, PagedCache(model.cache_shape, pages, ops.precision.dtype))
    tokens_per_step = settings.max_num_batched_tokens or max(512, settings.max_num_seqs)
    idle_pages = _IDLE_PREFIX_BYTES // page_bytes
    # A language model's steps read all of its weights, so it pays to fill its batches sooner.
    encoder_rows = (128 if family.spec.cross_attention else 256) * threads
    limits = Limits(
        pages,
        settings.max_num_seqs,
        tokens_per_step,
        encoder_rows,
        idle_pages,
        settings.enable_prefix_caching,
    )
    engine = Engine(family.spec, runner, limits, max_length)
    return_freed_memory()
    keep_freed_activations()
    start = time.monotonic()
    _warm_up(engine, family.spec, max_length)
    seconds = round(time.monotonic() - start, 3)

    dtype = str(ops.precision.dtype).removeprefix("torch.")
    quantization = "int8" if ops.precision.int8 else "none"
    ready = Ready(
        ops.name, ops.isa, dtype, quantization, fold, threads, max_length, settings.max_num_seqs, seconds
    )
    _announce(settings, ready, family)
    return engine, ready


def _suited_to(family: Family, settings: EngineSettings) -> EngineSettings:
    if not family.folds and settings.fold == "on":
        raise StartupError(f"{settings.model} does not pad its audio, so there is nothing to fold")
    if family.overflows_float16 and settings.dtype == "float16" and settings.quantization != "int8":
        log.warning("%s overflows in float16, so it runs in bfloat16", settings.model)
        settings = replace(settings, dtype="bfloat16")
    return settings if family.folds else replace(settings, fold="off")


def _length_that_fits(settings: EngineSettings, wanted: int, page_bytes: int) -> int:
    room = max((settings.kv_cache_memory_bytes or memory_limit() // 4) // page_bytes, 1) * PAGE_TOKENS
    if room < wanted:
        log.info(
            "The cache holds %d of the model's %d positions; --max-model-len asks for more", room, wanted
        )
    return min(room, wanted)


def _precision(settings: EngineSettings, int8: bool) -> Precision:
    automatic = "float16" if int8 else "float32"
    return Precision(getattr(torch, automatic if settings.dtype == "auto" else settings.dtype), int8)


def _choose_model(settings: EngineSettings, family: Family) -> tuple[Model, Backend, bool]:
    """The model in the fastest form that the settings allow and that the checkpoint has earned."""
    checkpoint = DummyCheckpoint() if settings.load_format == "dummy" else family.checkpoint()

    @cache
    def build(precision: Precision) -> tuple[Model, Backend]:
        ops = make_backend(precision, traced=settings.profiler_config is not None)
        return build_model(family, checkpoint, ops), ops

    # The reference back end's int8 is only a twin for testing: it is slower than float32.
    automatic_int8 = settings.dtype == "auto" and make_backend(Precision()).name != "reference"
    int8_options = {"int8": [True], "none": [False], "auto": [True, False] if automatic_int8 else [False]}
    fold_options = {"on": [True], "off": [False], "auto": [True, False]}
    # Fastest first: folding gives more than int8.
    options = [
        (int8, fold) for fold in fold_options[settings.fold] for int8 in int8_options[settings.quantization]
    ]

    int8, fold = options[0]
    if len(options) > 1 and isinstance(checkpoint, StoredCheckpoint):
        found = _divergences(family, checkpoint, lambda: build(Precision(torch.float16, int8=True))[0])
        passed = (o for o in options if found.of(int8=o[0], fold=o[1]) <= selfcheck.TOLERANCE)
        int8, fold = next(passed, options[-1])
        _log_verdict(found, options[0], (int8, fold))
        if _precision(settings, int8) != Precision(torch.float16, int8=True):
            build.cache_clear()
    if not int8 and isinstance(checkpoint, StoredCheckpoint):
        _check_memory(settings.model, checkpoint, _precision(settings, int8).dtype)
    return *build(_precision(settings, int8)), fold


def _check_memory(model: str, checkpoint: StoredCheckpoint, dtype: torch.dtype) -> None:
    needed = checkpoint.values() * (dtype if multiplies_natively(dtype) else torch.float32).itemsize
    if needed > memory_limit():
        raise StartupError(
            f"{model} needs {needed / 1e9:.1f} GB unquantised, and there are {memory_limit() / 1e9:.1f}; "
            "use --quantization int8"
        )


def _divergences(
    family: Family, checkpoint: StoredCheckpoint, quantised: Callable[[], Model]
) -> selfcheck.Divergences:
    key = verdicts.verdict_key(checkpoint.fingerprint())
    found = verdicts.recall(key)
    if found is None:
        log.info("Checking int8 and folding against this checkpoint's exact output; this happens once")
        found = selfcheck.measure(family, checkpoint, quantised())
        verdicts.remember(key, found)
    return found


def _log_verdict(found: selfcheck.Divergences, fastest: tuple[bool, bool], chosen: tuple[bool, bool]) -> None:
    measured = f"divergence {found.of(int8=fastest[0], fold=fastest[1]):.4f}, limit {selfcheck.TOLERANCE}"
    if chosen == fastest:
        log.info("Self-check passed (%s)", measured)
        return
    names = ("int8 (--quantization int8 forces it)", "folding (--fold on forces it)")
    dropped = [name for name, wanted, kept in zip(names, fastest, chosen, strict=True) if wanted and not kept]
    log.warning("Self-check failed (%s), so this checkpoint runs without %s", measured, " or ".join(dropped))


def _pool_pages(
    settings: EngineSettings, spec: ModelSpec, max_length: int, page_bytes: int, threads: int
) -> int:
    cross_rows = spec.audio_rows(spec.window_samples, fold=False) if spec.cross_attention else 0
    longest = pages_for(cross_rows) + pages_for(max_length)
    if settings.kv_cache_memory_bytes is None:
        # Beyond a few full windows per core, a larger batch no longer decodes faster.
        wanted = longest * min(settings.max_num_seqs, 2 * max(threads, 2) + 1)
        if not spec.cross_attention:
            wanted = pages_for(_USUAL_POSITIONS) * settings.max_num_seqs
        if longest * page_bytes > memory_limit():
            raise StartupError(f"a max_model_len of {max_length} needs more memory than there is")
        return max(longest, min(wanted, memory_limit() // 4 // page_bytes))
    if not longest * page_bytes <= settings.kv_cache_memory_bytes <= memory_limit():
        raise StartupError(
            f"kv_cache_memory_bytes (or VLLM_CPU_KVCACHE_SPACE) must be from {longest * page_bytes}, "
            f"which holds one sequence, to {memory_limit()}, which is all the memory there is"
        )
    return settings.kv_cache_memory_bytes // page_bytes


def _warm_up(engine: Engine, spec: ModelSpec, max_length: int) -> None:
    pcm = min(probe_clips(), key=lambda clip: len(clip.text)).pcm(spec.window_samples)
    hears = spec.cross_attention or (pcm and spec.audio_rows(len(pcm) // 4, True) + 2 < max_length)
    engine.add(Request([*[Audio(pcm, fold=True)] * bool(hears), Tokens((0,))], max_tokens=2))
    while engine.busy:
        for report in engine.step():
            if isinstance(report, Failure):
                raise StartupError(f"the first inference failed: {report.reason}")


def _announce(settings: EngineSettings, ready: Ready, family: Family) -> None:
    kernels = f"{ready.backend} back end" + (f" with {ready.isa} kernels" if ready.isa else "")
    precision = f"int8 with a {ready.dtype} cache" if ready.quantization == "int8" else ready.dtype
    folding = "on" if ready.fold else "off"
    log.info("%s: %s, %s, folding %s, %d threads", settings.model, kernels, precision, folding, ready.threads)
    if not native_kernels():
        log.warning(
            "The native kernels are not installed, so Stapes runs on plain PyTorch, several times slower. "
            "Install a C++ compiler and Python's headers, then reinstall Stapes with pip's --no-cache-dir"
        )
    elif settings.quantization == "none" or (settings.dtype != "auto" and settings.quantization == "auto"):
        log.info("--quantization int8 would be faster")
    if family.folds and settings.fold == "off":
        log.info("--fold auto would be faster on clips under 30 s")
