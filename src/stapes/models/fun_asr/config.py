"""Fun-ASR-Nano's audio config: FunASR's config.yaml, or the same sections in vLLM's config.json."""

from dataclasses import dataclass
from typing import Any, Self

from stapes.models.config import check_heads, read_config

# The features are frames of 25 ms every 10 ms. Every sixth, stacked with its neighbours, is an encoder row.
FRAME_SAMPLES, HOP_SAMPLES = 400, 160
BINS, STACKED_FRAMES, FRAMES_PER_ROW = 80, 7, 6
# With `use_low_frame_rate`, the decoder reads one adaptor row for every so many encoder rows.
_LOW_FRAME_RATE_FACTOR = 8
_PUBLISHED_CTC_CLASSES = 60515

# Settings that our encoder does not read. A config that gives one of them another value is refused.
_FIXED_SETTINGS: dict[str, dict[str, Any]] = {
    "frontend_conf": {
        "fs": 16000,
        "window": "hamming",
        "n_mels": BINS,
        "frame_length": 25,
        "frame_shift": 10,
        "lfr_m": STACKED_FRAMES,
        "lfr_n": FRAMES_PER_ROW,
        "cmvn_file": None,
    },
    "audio_encoder_conf": {"sanm_shfit": 0, "normalize_before": True},  # "shfit" is FunASR's spelling.
    "audio_adaptor_conf": {"downsample_rate": 1},
    "llm_conf": {"use_lora": False},
}
# A config in vLLM's layout need not give these, since they are the same in every published checkpoint.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "audio_encoder_conf": {
        "output_size": 512,
        "attention_heads": 4,
        "linear_units": 2048,
        "num_blocks": 50,
        "tp_blocks": 20,
    },
    "audio_adaptor_conf": {"use_low_frame_rate": True},
}


@dataclass(frozen=True)
class EncoderConfig:
    """FunASR's `audio_encoder_conf`."""

    output_size: int
    attention_heads: int
    linear_units: int
    num_blocks: int
    tp_blocks: int
    kernel_size: int = 11


@dataclass(frozen=True)
class AdaptorConfig:
    """FunASR's `audio_adaptor_conf` or `ctc_decoder_conf`."""

    ffn_dim: int = 2048
    n_layer: int = 2
    attention_heads: int = 8
    use_low_frame_rate: bool = False

    def output_rows(self, rows: int) -> int:
        """How many of its `rows` the decoder reads. It was trained to gather a clip into the first ones."""
        return -(-rows // _LOW_FRAME_RATE_FACTOR) if self.use_low_frame_rate else rows


@dataclass(frozen=True)
class FunAsrConfig:
    """The shapes of everything that comes before the decoder."""

    encoder: EncoderConfig
    adaptor: AdaptorConfig
    ctc: AdaptorConfig | None  # the adaptor before the CTC head, if the config declares one
    ctc_classes: int
    hidden_size: int  # of the decoder

    @classmethod
    def from_sections(cls, content: dict[str, Any], hidden_size: int) -> Self:
        """Read the config's sections. Raises ValueError for one that cannot be run."""
        encoder = read_config(EncoderConfig, content.get("audio_encoder_conf"))
        adaptor = read_config(AdaptorConfig, content.get("audio_adaptor_conf"))
        ctc = None
        if content.get("ctc_decoder"):
            ctc = read_config(AdaptorConfig, content.get("ctc_decoder_conf"))
        check_heads(encoder.output_size, encoder.attention_heads, "output_size")
        check_heads(hidden_size, adaptor.attention_heads, "hidden_size")
        _check_fixed_settings(content)
        return cls(encoder, adaptor, ctc, content.get("ctc_vocab_size", _PUBLISHED_CTC_CLASSES), hidden_size)


def sections_of_vllm_config(content: dict[str, Any]) -> dict[str, Any]:
    """The audio sections of a config.json in vLLM's layout, completed with the published sizes."""
    return {name: published | dict(content.get(name) or {}) for name, published in _PUBLISHED.items()}


def encoder_rows(samples: int) -> int:
    """The encoder's rows for a clip, before the adaptor drops any."""
    frames = 1 + max(samples - FRAME_SAMPLES, 0) // HOP_SAMPLES
    return -(-frames // FRAMES_PER_ROW)


def _check_fixed_settings(content: dict[str, Any]) -> None:
    for section, settings in _FIXED_SETTINGS.items():
        for name, supported in settings.items():
            if (found := (content.get(section) or {}).get(name, supported)) != supported:
                raise ValueError(f"{section}.{name} is {found!r}, and only {supported!r} is supported")
