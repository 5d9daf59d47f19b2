"""The decoder's forward pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.decoder.config import DecoderConfig
from stapes.models.layers import LayerReader
from stapes.models.model import Batch, Encoded
from stapes.models.prompt import Audio
from stapes.ops.backend import Backend, HeadNorm
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys

# Turns clips into their rows of the prompt, end to end.
AudioEncoder = Callable[[list[Audio]], Encoded]


class _Layer:
    def __init__(self, read: LayerReader, name: str, config: DecoderConfig, widths: list[int]) -> None:
        attention, inner = f"{name}.self_attn", config.intermediate_size
        projections = (f"{attention}.{part}_proj" for part in "qkv")
        self.qkv = read.linear(*projections, outputs=widths, norm=f"{name}.input_layernorm", split="outputs")
        self.o_proj = read.linear(f"{attention}.o_proj", inputs=widths[0], split="inputs")
        self.gate_up_proj = read.linear(
            f"{name}.mlp.gate_proj",
            f"{name}.mlp.up_proj",
            outputs=inner,
            norm=f"{name}.post_attention_layernorm",
            split="outputs",
        )
        self.down_proj = read.linear(f"{name}.mlp.down_proj", inputs=inner, split="inputs")
        self.q_norm: HeadNorm | None = None
        self.k_norm: HeadNorm | None = None
        if config.model_type == "qwen3":
            self.q_norm = _head_norm(read, f"{attention}.q_norm", config)
            self.k_norm = _head_norm(read, f"{attention}.k_norm", config)


def _head_norm(read: LayerReader, name: str, config: DecoderConfig) -> HeadNorm:
    return HeadNorm(read.on_device(read.get(f"{name}.weight", config.head_dim)), config.rms_norm_eps)


class Decoder:
    """A Llama, Qwen2 or Qwen3 decoder, with an optional audio `encoder` whose rows go in the prompt.

    `body` and `head` are the prefixes of its tensors' names in the checkpoint.
    """

    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        ops: Backend,
        body: str = "model.",
        head: str = "lm_head.",
        encoder: AudioEncoder | None = None,
    ) -> None:
        self._config = config
        self._ops = ops
        self._encoder = encoder
        read = LayerReader(
            checkpoint, ops, config.hidden_size, body, config.unbiased, config.rms_norm_eps, rms=True
        )
        key_heads = ops.group.local_heads(config.num_key_value_heads, "key/value heads of the decoder")
        self.cache_shape = CacheShape(config.num_hidden_layers, key_heads, config.head_dim)
        key_width = config.head_dim * config.num_key_value_heads
        widths = [config.head_dim * config.num_attention_heads, key_width, key_width]
        self._widths = [width // ops.group.size for width in widths]
        output = f"{body}embed_tokens." if config.tie_word_embeddings else head
        self._lm_head = read.output(f"{output}weight", config.vocab_size, "norm")
        self._embed_tokens = read.embedding("embed_tokens", config.vocab_size)
        self._layers = [_Layer(read, f"layers.{i}", config, widths) for i in range(config.num_hidden_layers)]
        self._inv_freq = read.on_device(_inverse_frequencies(config))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embed_tokens(tokens)

    def encode(self, clips: list[Audio]) -> Encoded:
        assert self._encoder is not None
        return self._encoder(clips)

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        angles = batch.positions.float()[:, None] * self._inv_freq
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        x = self._ops.decode(self._decode, batch.inputs, cache, cos_sin, batch.slots, batch.self_attn_keys)
        if not len(batch.scored_rows):
            return x.new_empty(0, self._config.vocab_size)
        return self._lm_head(x.index_select(0, batch.scored_rows))

    def _decode(
        self, x: Tensor, cache: PagedCache, cos_sin: Tensor, slots: Tensor, keys: PagedKeys
    ) -> Tensor:
        ops = self._ops
        for index, layer in enumerate(self._layers):
            q, k, v = layer.qkv(x).split_with_sizes(self._widths, 1)
            ops.write_cache(ops.rotate_heads(k, cos_sin, layer.k_norm), v, slots, cache, index)
            q = ops.rotate_heads(q, cos_sin, layer.q_norm)
            x = layer.o_proj(ops.paged_attention(q, keys, cache, index), x)
            x = layer.down_proj(ops.gated_silu(layer.gate_up_proj(x)), x)
        return x


def _inverse_frequencies(config: DecoderConfig) -> Tensor:
    rope = config.rope
    inv_freq: Tensor = 1 / rope["rope_theta"] ** (
        torch.arange(0, config.head_dim, 2).float() / config.head_dim
    )
    if rope["rope_type"] == "default":
        return inv_freq
    # Llama 3 slows the frequencies that made few rotations within its original context, keeps the fast ones,
    # and blends in between.
    rotations = inv_freq * rope["original_max_position_embeddings"] / (2 * math.pi)
    unscaled = (
        (rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    ).clamp(0, 1)
    blended: Tensor = inv_freq * (unscaled + (1 - unscaled) / rope["factor"])
    return blended
