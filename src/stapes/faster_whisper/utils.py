"""Finding and downloading models, and the other helpers of `faster_whisper.utils`."""

import logging
import os
import re
import shutil
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from stapes.errors import InvalidRequestError, StartupError
from stapes.models.files import ModelFiles
from stapes.models.names import SHORT_NAMES, hub_name, local_folder
from stapes.models.registry import open_family
from stapes.models.whisper.family import WhisperFamily

# The converted models that faster-whisper's short names stand for.
_CONVERTED = re.compile(
    r"(?:Systran|mobiuslabsgmbh|guillaumekln)/faster-(distil-)?whisper-(.+)|distil-whisper/(distil-)(.+)-ct2"
)


def get_logger() -> logging.Logger:
    return logging.getLogger("faster_whisper")  # where its users look


def available_models() -> list[str]:
    return [name for name, full in SHORT_NAMES.items() if "whisper" in full]


def model_source(name: str, cache: str | None, revision: str | None, *, local: bool) -> str:
    """Return the checkpoint that a name stands for. With `local`, that is its folder in the hub's cache."""
    if local_folder(name):
        return name
    if match := _CONVERTED.fullmatch(name):
        name = "".join(filter(None, match.groups()))
    if local:
        config = try_to_load_from_cache(hub_name(name), "config.json", cache, revision)
        if not isinstance(config, str):
            raise StartupError(
                f"{hub_name(name)} is not in the cache, and local_files_only forbids downloads"
            )
        return str(Path(config).parent)
    return name


def check_token(use_auth_token: str | bool | None) -> None:
    if use_auth_token not in (None, True):
        raise StartupError("use_auth_token is not supported; set HF_TOKEN")


def download_model(
    size_or_id: str,
    output_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    cache_dir: str | None = None,
    revision: str | None = None,
    use_auth_token: str | bool | None = None,
) -> str:
    """Fetch the original checkpoint, and return a folder that `WhisperModel` loads without the hub."""
    check_token(use_auth_token)
    if output_dir is not None and Path(output_dir, "model.bin").exists():
        raise StartupError(
            f"{output_dir} holds a CTranslate2 model, which Stapes cannot read; give another output_dir"
        )
    source = model_source(size_or_id, cache_dir, revision, local=local_files_only)
    files = ModelFiles(source, None if local_files_only else revision, cache_dir)
    if not isinstance(family := open_family(files), WhisperFamily):
        raise StartupError(f"{size_or_id} is not a Whisper model")
    # Reading each part fetches its files.
    family.text_prompts()
    family.checkpoint()
    folder = files.snapshot or str(Path(source).expanduser())
    if output_dir is None:
        return folder
    return os.fspath(shutil.copytree(folder, output_dir, dirs_exist_ok=True))


def format_timestamp(seconds: float, always_include_hours: bool = False, decimal_marker: str = ".") -> str:
    if seconds < 0:
        raise InvalidRequestError("seconds cannot be negative", "seconds")
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    hours = f"{whole // 3600:02}:" if always_include_hours or whole >= 3600 else ""
    return f"{hours}{whole // 60 % 60:02}:{whole % 60:02}{decimal_marker}{milliseconds:03}"
