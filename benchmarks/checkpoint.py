"""A local folder with the published files of a model, for the peers to read."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from stapes.models.names import full_name

SETTINGS_AND_TOKENIZER_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "normalizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
)


def fetch_checkpoint(model: str) -> Path:
    """Files are fetched by name, because some mirrors serve no repository listing."""
    if Path(model).is_dir():
        return Path(model).resolve()
    model = full_name(model)
    folder = Path(hf_hub_download(model, "config.json")).parent
    for name in SETTINGS_AND_TOKENIZER_FILES:
        _fetch_if_published(model, name)
    if _fetch_if_published(model, "model.safetensors") is None:
        index = Path(hf_hub_download(model, "model.safetensors.index.json"))
        for shard in set(json.loads(index.read_text())["weight_map"].values()):
            hf_hub_download(model, shard)
    return folder


def _fetch_if_published(model: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None
