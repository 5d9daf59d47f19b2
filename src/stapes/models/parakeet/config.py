"""Parakeet's config.json."""

from dataclasses import dataclass
from typing import Any, Self

from stapes.models.config import HEAD_SIZE_MULTIPLE, check_heads, read_config

HOP_SAMPLES = 160
SUBSAMPLING = 8
ROW_SAMPLES = SUBSAMPLING * HOP_SAMPLES  # per encoder row, 80 ms
# The model takes any length, but attention's cost grows with its square.
WINDOW_SAMPLES = 30 * 16000
# Each bin is normalised by its deviation, which takes two frames. A shorter clip is padded.
MIN_SAMPLES = 2 * HOP_SAMPLES

# All published checkpoints have these, and the kernels know no others.
_FIXED_ENCODER_FIELDS = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_factor": SUBSAMPLING,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}


def encoder_rows(samples: int) -> int:
    return -(-(max(samples, MIN_SAMPLES) // HOP_SAMPLES) // SUBSAMPLING)


def _check_fixed(content: dict[str, Any], fixed: dict[str, Any]) -> None:
    for name, value in fixed.items():
        if content.get(name, value) != value:
            raise ValueError(f"its {name} is {content[name]!r}, not {value}")


@dataclass(frozen=True)
class EncoderConfig:
    """The FastConformer's shape, with transformers' defaults. The field names are part of verdicts' keys."""

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    conv_kernel_size: int = 9
    subsampling_conv_channels: int = 256
    num_mel_bins: int = 80
    attention_bias: bool = True
    convolution_bias: bool = True
    scale_input: bool = True

    @classmethod
    def from_json(cls, content: Any) -> Self:
        config = read_config(cls, content)
        _check_fixed(content, _FIXED_ENCODER_FIELDS | {"num_key_value_heads": config.num_attention_heads})
        return config

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads, "hidden_size")
        if self.subsampling_conv_channels % HEAD_SIZE_MULTIPLE:
            raise ValueError(f"subsampling_conv_channels must be a multiple of {HEAD_SIZE_MULTIPLE}")
        if self.num_mel_bins % SUBSAMPLING or self.conv_kernel_size % 2 == 0:
            raise ValueError(f"num_mel_bins must be a multiple of {SUBSAMPLING}, and conv_kernel_size odd")


V3_ENCODER = EncoderConfig(num_mel_bins=128, attention_bias=False, convolution_bias=False, scale_input=False)


@dataclass(frozen=True)
class TdtConfig:
    """The prediction network and the joint network of a token-and-duration transducer."""

    vocab_size: int = 8193  # with the blank
    blank_token_id: int = 8192
    decoder_hidden_size: int = 640
    num_decoder_layers: int = 2
    max_symbols_per_step: int = 10  # the most tokens on one row
    durations: tuple[int, ...] = (0, 1, 2, 3, 4)  # in rows

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        _check_fixed(content, {"hidden_act": "relu"})
        durations = content.get("durations", cls.durations)
        if not (
            isinstance(durations, list | tuple)
            and durations
            and all(type(d) is int and d >= 0 for d in durations)
        ):
            raise ValueError(f"durations is {durations!r}")
        return read_config(cls, content | {"durations": tuple(durations)})

    def __post_init__(self) -> None:
        if self.decoder_hidden_size % HEAD_SIZE_MULTIPLE:
            raise ValueError(f"decoder_hidden_size must be a multiple of {HEAD_SIZE_MULTIPLE}")
        if self.blank_token_id >= self.vocab_size:
            raise ValueError("blank_token_id is outside the vocabulary")


@dataclass(frozen=True)
class CtcConfig:
    vocab_size: int = 1025  # with the blank
    pad_token_id: int = 1024  # the blank

    def __post_init__(self) -> None:
        if self.pad_token_id >= self.vocab_size:
            raise ValueError("pad_token_id is outside the vocabulary")
