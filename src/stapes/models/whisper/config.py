"""Whisper's config.json."""

from typing import Annotated, Literal

import msgspec

from stapes.models.whisper.folding import plan_rows

HOP_SAMPLES = 160
ROW_SAMPLES = 2 * HOP_SAMPLES

_Size = Annotated[int, msgspec.Meta(ge=1)]


class WhisperConfig(msgspec.Struct, frozen=True):
    vocab_size: _Size
    d_model: _Size
    encoder_layers: _Size
    encoder_attention_heads: _Size
    encoder_ffn_dim: _Size
    decoder_layers: _Size
    decoder_attention_heads: _Size
    decoder_ffn_dim: _Size
    num_mel_bins: _Size = 80
    max_source_positions: _Size = 1500
    max_target_positions: _Size = 448
    activation_function: Literal["gelu"] = "gelu"
    tie_word_embeddings: bool = True
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None

    def __post_init__(self) -> None:
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            if self.d_model % (16 * heads):
                raise ValueError(
                    f"d_model ({self.d_model}) must be a multiple of 16 times the heads ({heads})"
                )

    @property
    def hidden_size(self) -> int:
        return self.d_model

    @property
    def max_positions(self) -> int:
        return self.max_target_positions

    @property
    def window_samples(self) -> int:
        return self.max_source_positions * ROW_SAMPLES

    @property
    def cross_attention(self) -> bool:
        return True

    def kept_rows(self, samples: int, fold: bool) -> tuple[list[int], list[int]]:
        """The encoder rows to compute for a clip, and how many rows each stands for."""
        heard = -(-samples // ROW_SAMPLES) if fold else self.max_source_positions
        return plan_rows(heard, self.max_source_positions)

    def audio_rows(self, samples: int, fold: bool) -> int:
        return len(self.kept_rows(samples, fold)[0])
