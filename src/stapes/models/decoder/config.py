"""The decoder's config.json, or its section of an audio model's."""

from dataclasses import dataclass
from typing import Any, Self

from stapes.models.config import HEAD_SIZE_MULTIPLE, read_config

# Published configs leave out whatever equals the default of their class in transformers.
_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_DEFAULT_ROPE_THETA = 10000
_QWEN3_HEAD_DIM = 128

MODEL_TYPES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder's shape, under transformers' field names. Creating one checks that it can be run."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rope: dict[str, Any]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = "silu"
    use_sliding_window: bool = False

    @classmethod
    def from_json(cls, content: Any, model_type: str | None = None) -> Self:
        if not isinstance(content, dict):
            raise ValueError("it has no text_config")
        values: dict[str, Any] = _DEFAULTS | {
            name: value for name, value in content.items() if value is not None
        }
        values["model_type"] = model_type or values.get("model_type")
        rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
        heads = values["num_attention_heads"]
        try:
            head_dim = _QWEN3_HEAD_DIM if values["model_type"] == "qwen3" else values["hidden_size"] // heads
            rope = {
                "rope_theta": values.get("rope_theta", _DEFAULT_ROPE_THETA),
                "rope_type": rope.get("type", "default"),
            } | rope
        except (TypeError, ZeroDivisionError, AttributeError):
            raise ValueError("its sizes or rotary settings are malformed") from None
        return read_config(cls, values | {"rope": rope}, num_key_value_heads=heads, head_dim=head_dim)

    def __post_init__(self) -> None:
        if self.model_type not in MODEL_TYPES:
            raise ValueError(f"its decoder is of type {self.model_type!r}, not {' or '.join(MODEL_TYPES)}")
        if self.hidden_act != "silu":
            raise ValueError(f"its activation is {self.hidden_act!r}, not silu")
        if self.use_sliding_window:
            raise ValueError("sliding-window attention is not supported")
        if self.rope["rope_type"] not in ("default", "llama3"):
            raise ValueError(f"rotary scaling of type {self.rope['rope_type']!r} is not supported")
        if self.head_dim % HEAD_SIZE_MULTIPLE or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"head_dim must be a multiple of {HEAD_SIZE_MULTIPLE}, and the heads of the key/value heads"
            )

    @property
    def unbiased(self) -> tuple[str, ...]:
        """The projections that have no bias."""
        names = []
        if not self.attention_bias:
            if self.model_type != "qwen2":  # Qwen2 always has a bias on these three.
                names += ["q_proj", "k_proj", "v_proj"]
            names.append("o_proj")
        if not self.mlp_bias:
            names += ["gate_proj", "up_proj", "down_proj"]
        return tuple(names)
