"""Finding a checkpoint's family from its config."""

from collections.abc import Callable

from stapes.errors import StartupError
from stapes.models.family import Family
from stapes.models.files import ModelFiles
from stapes.models.whisper.family import WhisperFamily

_FAMILIES: dict[str, Callable[[ModelFiles], Family]] = {"whisper": WhisperFamily}


def open_family(files: ModelFiles) -> Family:
    model_type = files.read_json("config.json").get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        found = f"is of type {model_type!r}" if model_type else "has no model_type in its config.json"
        raise StartupError(
            f"{files.name} {found}; Stapes runs {', '.join(_FAMILIES)} checkpoints in the Hugging Face layout"
        )
    return _FAMILIES[model_type](files)
