"""Whisper's config.json."""

from dataclasses import dataclass
from typing import Any, Self

from stapes.models.config import check_heads, read_config
from stapes.models.prompt import Pauses
from stapes.models.whisper.folding import ROW_SAMPLES, RowPlan, plan_rows


@dataclass(frozen=True)
class WhisperConfig:
    """Whisper's shape, which also serves as its `DecoderSpec`.

    The field names are part of the self-check's keys, so renaming one discards the stored verdicts.
    """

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
        return read_config(cls, content)

    def __post_init__(self) -> None:
        if self.activation_function != "gelu":
            raise ValueError(f"its activation is {self.activation_function!r}, not gelu")
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            check_heads(self.d_model, heads)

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

    def row_plan(self, samples: int, fold: bool, pauses: Pauses | None = None) -> RowPlan:
        """The encoder rows to compute for a clip."""
        window = self.max_source_positions
        return plan_rows(-(-samples // ROW_SAMPLES), window, pauses) if fold else plan_rows(window, window)

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        return len(self.row_plan(samples, fold, pauses).rows)
