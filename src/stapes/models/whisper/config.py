"""Whisper's config.json."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from stapes.models.whisper.folding import plan_rows

HOP_SAMPLES = 160
ROW_SAMPLES = 2 * HOP_SAMPLES


@dataclass(frozen=True)
class WhisperConfig:
    vocab_size: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    num_mel_bins: int = 80
    max_source_positions: int = 1500
    max_target_positions: int = 448
    activation_function: str = "gelu"
    tie_word_embeddings: bool = True
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        found = {field.name: content.get(field.name, field.default) for field in fields(cls)}
        for field in fields(cls):
            if found[field.name] is MISSING:
                raise ValueError(f"it has no {field.name}")
            if field.type is int and not (isinstance(found[field.name], int) and found[field.name] > 0):
                raise ValueError(f"{field.name} is {found[field.name]!r}")
        return cls(**found)

    def __post_init__(self) -> None:
        if self.activation_function != "gelu":
            raise ValueError(f"its activation is {self.activation_function!r}, not gelu")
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
