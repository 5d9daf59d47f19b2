"""The audio section of Qwen2-Audio's config.json."""

from dataclasses import dataclass

# Samples per encoder row: two mel frames of 10 ms, as in Whisper.
ROW_SAMPLES = 320


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder's shape, with the defaults that published configs leave out."""

    d_model: int = 1280
    encoder_layers: int = 32
    encoder_attention_heads: int = 20
    encoder_ffn_dim: int = 5120
    num_mel_bins: int = 128
    max_source_positions: int = 1500


def encoder_rows(samples: int) -> int:
    """The encoder's rows for a clip, before they are pooled in pairs.

    A clip that is too short for one pair is padded with silence.
    """
    return max(-(-samples // ROW_SAMPLES), 2)
