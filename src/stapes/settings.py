"""What the user chose for the engine. Flags and `LLM` arguments both end up here."""

import json
import logging
import os
import re
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from stapes.errors import StartupError

log = logging.getLogger(__name__)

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
    "load_format": ("auto", "dummy"),
}
_HOST = r"[\w.-]+|\[?[\da-fA-F]*(:[\da-fA-F.]*){2,}]?"  # a name, or an IPv4 or IPv6 address
_LARGEST = {"max_model_len": 2**31, "max_num_seqs": 2**31, "kv_cache_memory_bytes": 2**62, "threads": 1024}


@dataclass(frozen=True)
class EngineSettings:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    dtype: str = "auto"
    quantization: str = "auto"
    fold: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    kv_cache_memory_bytes: int | None = None
    threads: int | None = None
    load_format: str = "auto"
    seed: int | None = None
    limit_mm_per_prompt: int = MOST_CLIPS
    enable_prompt_embeds: bool = False
    enable_mm_embeds: bool = False
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None  # with its links resolved


# Other servers' settings that mean nothing here, and why.
_WITHOUT_EFFECT = {
    "gpu_memory_utilization": "Stapes runs on the CPU",
    "enforce_eager": "nothing is compiled",
    "compilation_config": "nothing is compiled",
    "trust_remote_code": "a checkpoint's own code is never run",
}
# Others of which only some values can be honoured, and the remedy for the rest.
_RESTRICTED: dict[str, tuple[tuple[object, ...], str]] = {
    "tensor_parallel_size": ((1,), "one process uses all cores, so leave it out"),
    "device": (("auto", "cpu"), "Stapes runs on the CPU, so leave it out"),
    "hub": (("hf", "huggingface"), "download the model with `modelscope download`, and give its folder"),
}
SETTING_NAMES = (*(field.name for field in fields(EngineSettings)), *_WITHOUT_EFFECT, *_RESTRICTED)


def make_settings(**choices: Any) -> EngineSettings:
    """Check and convert the user's choices. None stands for the default."""
    for name in choices.keys() - SETTING_NAMES:
        raise StartupError(f"unknown setting {name!r}; the settings are {', '.join(SETTING_NAMES)}")
    given = {name: value for name, value in choices.items() if value is not None}
    for name, reason in _WITHOUT_EFFECT.items():
        value = given.pop(name, None)
        if name == "gpu_memory_utilization" and not (
            value is None or (isinstance(value, Real) and 0 < float(value) <= 1)
        ):
            raise StartupError(f"{name} must be above 0 and at most 1, not {value!r}")
        if value:
            log.info("%s has no effect: %s", name, reason)
    for name, (allowed, remedy) in _RESTRICTED.items():
        if (value := given.pop(name, allowed[0])) not in allowed:
            raise StartupError(f"{name} cannot be {value!r}; {remedy}")
    return EngineSettings(**{name: _convert(name, value) for name, value in given.items()})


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
        if isinstance(limit, int) and limit >= 0:
            return limit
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


def _convert(name: str, value: object) -> Any:
    if name == "allowed_media_domains":
        return _domains(value)
    if name == "allowed_local_media_path":
        return _folder(value)
    if name == "limit_mm_per_prompt":
        return _clip_limit(value)
    if name == "seed":
        if not isinstance(value, Integral):
            raise StartupError(f"seed must be a whole number, not {value!r}")
        return int(value)
    if name.startswith("enable_"):
        if not isinstance(value, bool):
            raise StartupError(f"{name} must be True or False, not {value!r}")
        return value
    if name in CHOICES:
        spelling = str(value).removeprefix("torch.")
        if spelling not in CHOICES[name]:
            raise StartupError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        return DTYPE_SPELLINGS.get(spelling, spelling)
    if name in _LARGEST:
        if not (isinstance(value, Integral) and 1 <= int(value) <= _LARGEST[name]):
            raise StartupError(f"{name} must be a whole number from 1 to {_LARGEST[name]}, not {value!r}")
        return int(value)
    if not (isinstance(value, str) and value):
        raise StartupError(f"{name} must be a name, not {value!r}")
    return value
