"""What the user chose for the engine. Flags and `LLM` arguments both end up here."""

from typing import Annotated, Any, Literal

import msgspec

from stapes.errors import StartupError

DEFAULT_MODEL = "openai/whisper-small"

DTYPE_SPELLINGS = {
    "auto": "auto",
    **dict.fromkeys(["float32", "float", "fp32"], "float32"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "half", "fp16"], "float16"),
}

Positive = Annotated[int, msgspec.Meta(ge=1)]


class EngineSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, msgspec.Meta(min_length=1)] = DEFAULT_MODEL
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["auto", "int8", "none"] = "auto"
    fold: Literal["auto", "on", "off"] = "auto"
    max_model_len: Positive | None = None
    max_num_seqs: Positive = 64
    kv_cache_memory_bytes: Positive | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    load_format: Literal["auto", "dummy"] = "auto"


def make_settings(**choices: Any) -> EngineSettings:
    """Check and convert the user's choices. None stands for the default."""
    given = {name: value for name, value in choices.items() if value is not None}
    if "dtype" in given:
        spelling = str(given["dtype"]).removeprefix("torch.")
        given["dtype"] = DTYPE_SPELLINGS.get(spelling, spelling)
    try:
        return msgspec.convert(given, EngineSettings)
    except msgspec.ValidationError as error:
        raise StartupError(f"invalid setting: {str(error).replace('`$.', '`')}") from None
