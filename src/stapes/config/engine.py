"""What the user chose for the engine. Flags and `LLM` arguments both end up here."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from stapes.config import vllm_compat
from stapes.config.compilation import CompilationSettings, read_compilation_config
from stapes.config.env import check_core_lists, settings_from_variables
from stapes.config.profiler import ProfilerSettings, read_profiler_config
from stapes.errors import StartupError, suggestion
from stapes.utils.checks import is_number

DEFAULT_MODEL = "openai/whisper-small"
MOST_CLIPS = 999

DTYPE_SPELLINGS = {
    "auto": "auto",
    **dict.fromkeys(["float32", "float", "fp32"], "float32"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "half", "fp16"], "float16"),
}
CHOICES = {
    "dtype": tuple(DTYPE_SPELLINGS),
    "quantization": ("auto", "int8", "none"),
    "fold": ("auto", "on", "off"),
    "load_format": ("auto", "dummy", "safetensors", "pt", "hf"),  # As in vLLM, hf is the same as auto.
    "generation_config": ("auto", "vllm"),
}
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}
_HOST = r"[\w.-]+|\[?[\da-fA-F]*(:[\da-fA-F.]*){2,}]?"  # a name, or an IPv4 or IPv6 address
_LARGEST = {
    "max_model_len": 2**31,
    "max_num_seqs": 2**31,
    "max_num_batched_tokens": 2**31,
    "kv_cache_memory_bytes": 2**62,
    **dict.fromkeys(["threads", "tensor_parallel_size", "data_parallel_size"], 1024),
}
_GPU_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is under Windows.
_INTERNAL = ("commit", "cores", "replica", "rank")


@dataclass(frozen=True)
class EngineSettings:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    dtype: str = "auto"
    quantization: str = "auto"
    fold: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_memory_bytes: int | None = None
    threads: int | None = None
    load_format: str = "auto"
    seed: int | None = None
    limit_mm_per_prompt: int = MOST_CLIPS
    enable_prompt_embeds: bool = False
    enable_mm_embeds: bool = False
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None  # with its links resolved
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    generation_config: str = "auto"  # vllm leaves out the checkpoint's sampling defaults
    download_dir: str | None = None
    disable_log_stats: bool = False
    profiler_config: ProfilerSettings | None = None
    device: str = "auto"
    gpu_memory_utilization: float | None = None
    enforce_eager: bool = False
    compilation_config: CompilationSettings = field(default_factory=CompilationSettings)
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    # What `revision` stood for when the model was first opened, so that every process reads the same files.
    commit: str | None = None
    # To bind each process's compute threads to. None leaves that to us.
    cores: tuple[tuple[int, ...], ...] | None = None
    # Which of the processes these settings are for.
    replica: int = 0
    rank: int = 0

    @property
    def processes(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def may_use_gpu(self) -> bool:
        """As far as can be told without PyTorch."""
        if self.device != "auto":
            return self.device != "cpu"
        is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        return self.quantization != "int8" and is_visible and any(map(os.path.exists, _GPU_FILES))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        given = json.loads(text)
        profiler = given.pop("profiler_config")
        given["compilation_config"] = CompilationSettings(**given["compilation_config"])
        return cls(**given, profiler_config=profiler and ProfilerSettings(**profiler))


SETTING_NAMES = (
    *(each.name for each in fields(EngineSettings) if each.name not in _INTERNAL),
    *vllm_compat.NAMES,
)


def make_settings(**choices: Any) -> EngineSettings:
    """Check and convert the user's choices. None stands for the default."""
    for name in choices.keys() - SETTING_NAMES:
        raise StartupError(f"unknown setting {name!r}{suggestion(name, SETTING_NAMES)}")
    given: dict[str, Any] = {}
    for source in (settings_from_variables(), choices):
        given |= {name: value for name, value in source.items() if value is not None}
    own = vllm_compat.without_foreign(given)
    settings = EngineSettings(**{name: _convert(name, value) for name, value in own.items()})
    check_core_lists(settings.cores, settings.processes)
    return settings


def size(text: str) -> int:
    """A count as vLLM writes it: 1k is 1000 and 1K is 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG]?)", text)
    if match is None or ("." in text and not match[2]):
        raise ValueError(text)
    return round(float(match[1]) * _MULTIPLES[match[2]])


def _clip_limit(value: Any) -> int:
    """vLLM writes {"audio": 1}, {"audio": {"count": 1}} or audio=1."""
    try:
        if isinstance(value, str):
            value = (
                json.loads(value)
                if "{" in value
                else {k: int(v) for k, v in (p.split("=") for p in value.split(","))}
            )
        limit = value.get("audio", MOST_CLIPS)
        limit = limit["count"] if isinstance(limit, dict) else limit
        if is_number(limit, int) and limit >= 0:
            return int(limit)
    except (ValueError, KeyError, AttributeError):
        pass
    raise StartupError(f'limit_mm_per_prompt must be like {{"audio": 1}}, not {value!r}')


def _domains(value: Any) -> tuple[str, ...]:
    hosts = [value] if isinstance(value, str) else value
    if not (isinstance(hosts, list | tuple) and all(re.fullmatch(_HOST, str(host)) for host in hosts)):
        raise StartupError(
            f"allowed_media_domains must be host names, without scheme, port or wildcard, not {value!r}"
        )
    return tuple(host.lower().strip("[]") for host in hosts)


def _folder(value: Any) -> str | None:
    if value and not (isinstance(value, str | os.PathLike) and os.path.isdir(value)):
        raise StartupError(f"allowed_local_media_path must be a folder, not {value!r}")
    return os.path.realpath(value) if value else None


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|xpu)(:[0-9]{1,3})?", name := str(value).lower()):
        raise StartupError(
            f"device must be auto, cpu, cuda, xpu, or the first to use as in cuda:1, not {value!r}"
        )
    return name


def _share(value: Any) -> float:
    if not (is_number(value) and 0 < float(value) <= 1):
        raise StartupError(f"gpu_memory_utilization must be above 0 and at most 1, not {value!r}")
    return float(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    "allowed_media_domains": _domains,
    "allowed_local_media_path": _folder,
    "limit_mm_per_prompt": _clip_limit,
    "profiler_config": read_profiler_config,
    "compilation_config": read_compilation_config,
    "device": _device,
    "gpu_memory_utilization": _share,
    "cores": tuple,
}


def _convert(name: str, value: Any) -> Any:
    if name in _READERS:
        return _READERS[name](value)
    if name == "max_model_len" and str(value) in ("-1", "auto"):
        return None
    if name == "seed":
        if not is_number(value, int):
            raise StartupError(f"seed must be a whole number, not {value!r}")
        return int(value)
    if name.startswith(("enable_", "disable_", "enforce_")):
        if not isinstance(value, bool):
            raise StartupError(f"{name} must be True or False, not {value!r}")
        return value
    if name in CHOICES:
        spelling = str(value).removeprefix("torch.")
        if spelling not in CHOICES[name]:
            raise StartupError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        return DTYPE_SPELLINGS.get(spelling, spelling)
    if name in _LARGEST:
        with suppress(ValueError):
            value = size(value) if isinstance(value, str) else value
        if not (is_number(value, int) and 1 <= int(value) <= _LARGEST[name]):
            raise StartupError(f"{name} must be a whole number from 1 to {_LARGEST[name]}, not {value!r}")
        return int(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(value, str) and value):
        raise StartupError(f"{name} must be a name, not {value!r}")
    return value
