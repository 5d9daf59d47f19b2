"""What a model's name stands for: a folder, a short name, or a name on the Hugging Face hub."""

from pathlib import Path

_WHISPER_SIZES = ("tiny", "base", "small", "medium")
_CONFIG_FILES = ("config.json", "config.yaml")
_DISTILLED = ("small.en", "medium.en", "large-v2", "large-v3", "large-v3.5")

# The names that openai-whisper and faster-whisper take, with the meanings that they give them, and one
# for Parakeet.
SHORT_NAMES = {
    **{size: f"openai/whisper-{size}" for size in _WHISPER_SIZES},
    **{f"{size}.en": f"openai/whisper-{size}.en" for size in _WHISPER_SIZES},
    "large-v1": "openai/whisper-large",
    "large-v2": "openai/whisper-large-v2",
    "large-v3": "openai/whisper-large-v3",
    "large": "openai/whisper-large-v3",
    "large-v3-turbo": "openai/whisper-large-v3-turbo",
    "turbo": "openai/whisper-large-v3-turbo",
    **{f"distil-{size}": f"distil-whisper/distil-{size}" for size in _DISTILLED},
    "parakeet": "nvidia/parakeet-tdt-0.6b-v3",
}


def hub_name(name: str) -> str:
    """Expand a short name such as `tiny`, and return any other as it is. This never looks at the disk."""
    return SHORT_NAMES.get(name, name)


def local_folder(name: str) -> Path | None:
    """The folder that a name stands for, if any.

    A folder with a short name counts only if it holds a config, since people also name their output folders
    `tiny` or `base`.
    """
    folder = Path(name).expanduser()
    if name in SHORT_NAMES and not any((folder / config).is_file() for config in _CONFIG_FILES):
        return None
    return folder if folder.is_dir() else None


def full_name(name: str) -> str:
    """A name that means the same model from any working folder."""
    folder = local_folder(name)
    return str(folder.absolute()) if folder else hub_name(name)
