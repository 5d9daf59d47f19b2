"""What the user chose for the engine. Flags and `LLM` arguments both end up here."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from stapes.errors import StartupError

DEFAULT_MODEL = "openai/whisper-small"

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


SETTING_NAMES = tuple(field.name for field in fields(EngineSettings))


def make_settings(**choices: Any) -> EngineSettings:
    """Check and convert the user's choices. None stands for the default."""
    for name in choices.keys() - SETTING_NAMES:
        raise StartupError(f"unknown setting {name!r}; the settings are {', '.join(SETTING_NAMES)}")
    return EngineSettings(
        **{name: _convert(name, value) for name, value in choices.items() if value is not None}
    )


def _convert(name: str, value: object) -> Any:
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
