"""The published shapes of the models that are timed, small ones of the same kinds, and audio for them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from stapes.engine.messages import AudioRequest, GenerateRequest
from stapes.engine.probe import probe_clips
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio, Tokens
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.reference import ReferenceBackend

Clip = NDArray[np.float32]

# Random weights never stop by themselves, so both sides write as much as read English has: some 2.7 words
# a second, with their punctuation, and an end.
_TOKENS_PER_SECOND, _ENDING_TOKENS = 3.3, 2
# Parakeet's tokens are shorter, and it also chooses blanks.
CHOICES_PER_TOKEN = 2
BEFORE_AUDIO, AFTER_AUDIO = tuple(range(10, 28)), tuple(range(30, 50))
WHISPER_OPENING = (1, 2, 3, 4)
AUDIO_TOKEN = 5


def is_whisper(model: str) -> bool:
    return model.startswith("whisper")


def is_parakeet(model: str) -> bool:
    return model.startswith("parakeet")


def tokens_for(clips: list[Clip]) -> int:
    """For each clip, on average."""
    return round(_TOKENS_PER_SECOND * sum(map(len, clips)) / len(clips) / 16000) + _ENDING_TOKENS


def _parakeet_config(*, small: bool) -> dict[str, Any]:
    encoder: dict[str, Any] = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
    encoder["num_mel_bins"] = 128
    if not small:  # With no step over rows, random weights make as many choices as they are allowed.
        return {"model_type": "parakeet_tdt", "encoder_config": encoder, "durations": [0]}
    encoder |= {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder |= {"intermediate_size": 192, "subsampling_conv_channels": 32}
    head = {"vocab_size": 500, "blank_token_id": 499, "decoder_hidden_size": 64, "durations": [0]}
    return {"model_type": "parakeet_tdt", "encoder_config": encoder, **head}


def config_of(model: str, *, small: bool) -> dict[str, Any]:
    if is_parakeet(model):
        return _parakeet_config(small=small)
    width, layers, heads = (128, 2, 2) if small else (1280, 32, 20)
    encoder = {"d_model": width, "num_mel_bins": 128, "encoder_layers": layers}
    encoder |= {"encoder_attention_heads": heads, "encoder_ffn_dim": 4 * width}
    if is_whisper(model):
        layers = min(layers, 4) if model.endswith("turbo") else layers
        decoder = {"decoder_layers": layers, "decoder_attention_heads": heads, "decoder_ffn_dim": 4 * width}
        ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
        return {"model_type": "whisper", "vocab_size": 500 if small else 51866, **encoder, **decoder, **ids}
    sizes = (500, 128, 192, 2, 2) if small else (156032, 4096, 11008, 32, 32)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text = dict(zip(names, sizes, strict=True)) | {"num_key_value_heads": sizes[-1], "model_type": "qwen2"}
    text["max_position_embeddings"] = 8192
    return {
        "model_type": "qwen2_audio",
        "audio_config": encoder,
        "text_config": text,
        "audio_token_index": AUDIO_TOKEN,
    }


def save_config(model: str, folder: Path, *, small: bool) -> None:
    (folder / "config.json").write_text(json.dumps(config_of(model, small=small)))
    # large-v3 times its words with ten heads, and turbo with six.
    heads = [[layer, layer % 20] for layer in range(7, 27, 2)]
    if small:
        heads = [[1, 0]]
    elif model.endswith("turbo"):
        heads = [[layer, head] for layer in (2, 3) for head in (3, 6, 11)]
    (folder / "generation_config.json").write_text(json.dumps({"alignment_heads": heads}))


class _RandomWeights(dict[str, torch.Tensor]):
    """Random weights at a trained model's scale.

    With the engine's dummy weights attention is nearly even, and a fault in it would not show.
    """

    def get(self, name: str, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(len(self)))
        if len(shape) == 1:
            mean = 1 if name.endswith((".weight", "running_var")) else 0  # A norm's scale, or a bias.
            return self.setdefault(name, values / 10 + mean)
        return self.setdefault(name, values * values[0].numel() ** -0.5)


def save_weights(folder: Path) -> None:
    open_family(ModelFiles(str(folder))).build(weights := _RandomWeights(), ReferenceBackend(Precision()))
    save_file(dict(weights), folder / "model.safetensors")


def make_clips(seconds: list[float]) -> list[Clip]:
    """No two are alike, or a prefix cache would answer for them."""
    speech = np.frombuffer(b"".join(clip.pcm(480000) for clip in probe_clips()), np.float32)
    return [np.resize(np.roll(speech, -997 * i), round(16000 * length)) for i, length in enumerate(seconds)]


def request_for(model: str, clip: Clip, tokens: int, *, fold: bool = True) -> GenerateRequest | AudioRequest:
    """As the server makes it, word times included."""
    if is_parakeet(model):
        return AudioRequest(Audio(clip.tobytes()), max_tokens=CHOICES_PER_TOKEN * tokens)
    audio = Audio(clip.tobytes(), fold)
    if is_whisper(model):
        return GenerateRequest([audio, Tokens(WHISPER_OPENING)], tokens, timed=True, tokens_per_report=tokens)
    return GenerateRequest(
        [Tokens(BEFORE_AUDIO), audio, Tokens(AFTER_AUDIO)], tokens, tokens_per_report=tokens
    )
