"""vLLM's environment variables for the engine."""

import logging
import os
import re
from typing import Any

from stapes.config.limits import LIMITS
from stapes.errors import StartupError

log = logging.getLogger(__name__)

_BIND, _CACHE, _PROFILES = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_KVCACHE_SPACE", "VLLM_TORCH_PROFILER_DIR"
_READ_ELSEWHERE = (
    "VLLM_API_KEY",
    "VLLM_LOGGING_LEVEL",
    "VLLM_LOG_STATS_INTERVAL",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
)
_MOST_CORES = 4096


def settings_from_variables() -> dict[str, Any]:
    """Flags win over these. Any other variable of vLLM's gets a notice."""
    given = {
        name: value.strip()
        for name, value in os.environ.items()
        if name.startswith("VLLM_") and value.strip()
    }
    settings: dict[str, Any] = {}
    if (bind := given.pop(_BIND, "auto")) != "auto":
        settings["cores"] = () if bind in ("nobind", "all") else tuple(map(_cores, bind.split("|")))
    if gibibytes := given.pop(_CACHE, None):
        if not gibibytes.isdecimal():
            raise StartupError(f"{_CACHE} must be a whole number of GiB, not {gibibytes!r}")
        settings["kv_cache_memory_bytes"] = int(gibibytes) << 30 or None
    if folder := given.pop(_PROFILES, None):
        settings["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": folder}
    limits = (variable for limit in LIMITS.values() for variable in limit.metadata["variables"])
    if unused := sorted(given.keys() - {*_READ_ELSEWHERE, *limits}):
        log.info("These variables have no effect here: %s", ", ".join(unused))
    return settings


def check_core_lists(lists: tuple[tuple[int, ...], ...] | None, processes: int) -> None:
    if lists and len(lists) != processes:
        raise StartupError(
            f"{_BIND} has {len(lists)} lists of CPUs, but tensor_parallel_size times data_parallel_size is "
            f"{processes}; give one list for each rank, with | between them"
        )


def _cores(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < _MOST_CORES:
            raise StartupError(f"{_BIND} must be auto, nobind or a list like 0-31,33, not {text!r}")
        cores.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    if not hasattr(os, "sched_setaffinity"):
        raise StartupError(f"{_BIND} needs Linux; use --threads")
    if missing := cores - os.sched_getaffinity(0):
        raise StartupError(f"{_BIND} names CPU {min(missing)}, which this process may not use")
    return tuple(sorted(cores))
