"""Finding a checkpoint's family from its config."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stapes.config.engine import EngineSettings
from stapes.errors import StartupError
from stapes.models.decoder.config import MODEL_TYPES
from stapes.models.decoder.family import TextFamily
from stapes.models.files import ModelFiles
from stapes.models.fun_asr.family import FunAsrFamily
from stapes.models.interfaces import Family
from stapes.models.parakeet.family import ParakeetFamily
from stapes.models.qwen2_audio.family import Qwen2AudioFamily
from stapes.models.qwen3_asr.family import Qwen3AsrFamily
from stapes.models.whisper.family import WhisperFamily

_FAMILIES: dict[str, Callable[[ModelFiles], Family]] = {
    "whisper": WhisperFamily,
    "parakeet_tdt": ParakeetFamily,
    "parakeet_ctc": ParakeetFamily,
    "qwen2_audio": Qwen2AudioFamily,
    "qwen3_asr": Qwen3AsrFamily,
    **dict.fromkeys(MODEL_TYPES, TextFamily),
}


def register_family(model_type: str, make_family: Callable[[ModelFiles], Family]) -> None:
    """Open the checkpoints whose config.json has this `model_type` with `make_family`."""
    _FAMILIES[model_type] = make_family


def open_model(settings: EngineSettings) -> tuple[EngineSettings, Family]:
    """The settings pinned to one commit of the model, and its family.

    Give those settings to every process that opens the model later, so that all have the same files.
    """
    files = ModelFiles(
        settings.model,
        settings.revision,
        settings.download_dir,
        commit=settings.commit,
        snapshot=settings.snapshot,
        load_format=settings.load_format,
    )
    family = open_family(files)
    return replace(settings, commit=files.commit, snapshot=files.snapshot), family


def open_family(files: ModelFiles) -> Family:
    has_json = files.require("config.json", "config.yaml").name == "config.json"
    config = files.read_json("config.json") if has_json else {}
    try:
        return _family_class(files, config)(files)
    except ValueError as error:
        raise StartupError(f"the config of {files.name} cannot be run: {error}") from None


def _family_class(files: ModelFiles, config: dict[str, Any]) -> Callable[[ModelFiles], Family]:
    model_type, listed = config.get("model_type"), config.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    # Audio models that were converted for vLLM carry the model_type of their text decoder.
    if architecture == "FunASRForConditionalGeneration":
        return FunAsrFamily.from_vllm_layout
    if model_type in MODEL_TYPES and architecture.endswith("ForConditionalGeneration"):
        found = f"is a {architecture}"
    elif isinstance(model_type, str) and model_type in _FAMILIES:
        return _FAMILIES[model_type]
    elif "suppress_ids" in config:
        raise StartupError(
            f"{files.name} is a CTranslate2 model, which Stapes cannot read. Give the checkpoint that it was "
            "converted from: a size such as large-v3, its name on the hub, or its folder"
        )
    elif files.find("config.yaml"):
        return FunAsrFamily.from_funasr_layout
    elif model_type:
        found = f"is of type {model_type!r}"
    else:
        found = "has no model_type in its config.json"
    raise StartupError(
        f"{files.name} {found}; Stapes runs {', '.join(_FAMILIES)} checkpoints in the Hugging Face "
        "layout, and Fun-ASR-Nano in FunASR's or vLLM's"
    )
