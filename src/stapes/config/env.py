"""The environment variables that stand in for flags, most of them vLLM's. A flag wins over a variable."""

import logging
import math
import os
import re
from contextlib import suppress
from typing import Any

from stapes.config.limits import LIMITS, variables_of
from stapes.errors import StartupError

log = logging.getLogger(__name__)

API_KEY_VARIABLES = ("STAPES_API_KEY", "VLLM_API_KEY")  # The first that is set counts.
_CORES = "VLLM_CPU_OMP_THREADS_BIND"
_CACHE_GIB = "VLLM_CPU_KVCACHE_SPACE"
_PROFILER_DIR = "VLLM_TORCH_PROFILER_DIR"
_LOG_INTERVAL = "VLLM_LOG_STATS_INTERVAL"
_READ_ELSEWHERE = ("VLLM_LOGGING_LEVEL", "VLLM_MEDIA_URL_ALLOW_REDIRECTS")
_MAX_CORES = 4096  # It keeps a mistyped range from filling the memory.


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()


def report_unused_variables() -> None:
    """Log the variables of vLLM's that are set, but that Stapes does not read."""
    used = {*API_KEY_VARIABLES, _CORES, _CACHE_GIB, _PROFILER_DIR, _LOG_INTERVAL, *_READ_ELSEWHERE}
    used.update(*map(variables_of, LIMITS))
    unused = [name for name in os.environ if name.startswith("VLLM_") and name not in used and _read(name)]
    if unused:
        log.info("These variables have no effect here: %s", ", ".join(sorted(unused)))


def engine_args_from_env() -> dict[str, Any]:
    """The engine's arguments that variables set."""
    args: dict[str, Any] = {}
    if gibibytes := _read(_CACHE_GIB):
        if not gibibytes.isdecimal():
            raise StartupError(f"{_CACHE_GIB} must be a whole number of GiB, not {gibibytes!r}")
        if int(gibibytes) > 0:
            args["kv_cache_memory_bytes"] = int(gibibytes) << 30
    if folder := _read(_PROFILER_DIR):
        args["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": folder}
    return args


def core_lists_from_env(num_processes: int) -> tuple[tuple[int, ...], ...] | None:
    """The cores to bind each engine process to. None leaves the choice to Stapes, and () binds nothing."""
    text = _read(_CORES)
    if text in ("", "auto"):
        return None
    if text in ("nobind", "all"):
        return ()
    lists = tuple(map(_parse_cores, text.split("|")))
    if len(lists) != num_processes:
        raise StartupError(
            f"{_CORES} has {len(lists)} lists of CPUs, but tensor_parallel_size times data_parallel_size is "
            f"{num_processes}; give one list for each rank, with | between them"
        )
    return lists


def _parse_cores(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < _MAX_CORES:
            raise StartupError(f"{_CORES} must be auto, nobind or a list like 0-31,33, not {text!r}")
        cores.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    if not hasattr(os, "sched_setaffinity"):
        raise StartupError(f"{_CORES} needs Linux; use --threads")
    if missing := cores - os.sched_getaffinity(0):
        raise StartupError(f"{_CORES} names CPU {min(missing)}, which this process may not use")
    return tuple(sorted(cores))


def limit_from_env(name: str) -> float | None:
    """The tightest value that any variable sets for a limit. As in vLLM, 0 stands for no limit."""
    values = []
    for variable, unit in variables_of(name).items():
        if text := _read(variable):
            try:
                number = float(text)
            except ValueError:
                number = math.nan
            if not number >= 0:
                raise StartupError(f"{variable} must be a number, or 0 for no limit, not {text!r}")
            values.append(number * unit or math.inf)
    return min(values, default=None)


def log_interval_from_env(default: float) -> float:
    """The seconds between two lines of statistics in the log."""
    text = os.environ.get(_LOG_INTERVAL) or str(default)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise StartupError(f"{_LOG_INTERVAL} must be a number of seconds above 0, not {text!r}")
