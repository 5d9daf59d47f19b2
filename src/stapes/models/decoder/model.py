"""The decoder's forward pass, written once over the operations."""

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
from stapes.ops.cache import CacheShape, PagedCache

# Clips into their rows of the prompt, end to end.
AudioEncoder = Callable[[list[Audio]], Encoded]


class _Layer:
    def __init__(self, read: LayerReader, name: str, config: DecoderConfig, widths: list[int]) -> None:
        attention, inner = f"{name}.self_attn", config.intermediate_size
        projections = (f"{attention}.{part}_proj" for part in "qkv")
        self.qkv = read.linear(*projections, outputs=widths, norm=f"{name}.input_layernorm", split="outputs")
        self.attended = read.linear(f"{attention}.o_proj", inputs=widths[0], split="inputs")
        self.expand = read.linear(
            f"{name}.mlp.gate_proj",
            f"{name}.mlp.up_proj",
            outputs=inner,
            norm=f"{name}.post_attention_layernorm",
            split="outputs",
        )
        self.contract = read.linear(f"{name}.mlp.down_proj", inputs=inner, split="inputs")
        self.q_norm, self.k_norm = (
            HeadNorm(
                read.on_device(read.get(f"{attention}.{part}_norm.weight", config.head_dim)),
                config.rms_norm_eps,
            )
            if config.model_type == "qwen3"
            else None
            for part in "qk"
        )


class Decoder:
    """`body` and `head` are where its tensors' names begin in the checkpoint."""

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
        key_heads = ops.group.own_heads(config.num_key_value_heads, "key/value heads of the decoder")
        self.cache_shape = CacheShape(config.num_hidden_layers, key_heads, config.head_dim)
        widths = [
            config.head_dim * heads
            for heads in (config.num_attention_heads, *[config.num_key_value_heads] * 2)
        ]
        self._widths = [width // ops.group.size for width in widths]
        output = f"{body}embed_tokens." if config.tie_word_embeddings else head
        self._logits = read.output(f"{output}weight", config.vocab_size, "norm")
        self._tokens = read.embedding("embed_tokens", config.vocab_size)
        self._layers = [_Layer(read, f"layers.{i}", config, widths) for i in range(config.num_hidden_layers)]
        self._rates = read.on_device(_rotation_rates(config))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._tokens(tokens)

    def encode(self, clips: list[Audio]) -> Encoded:
        assert self._encoder is not None
        return self._encoder(clips)

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        ops, x = self._ops, batch.inputs
        angles = batch.positions.float()[:, None] * self._rates
        turns = torch.cat([angles.cos(), angles.sin()], 1)
        for index, layer in enumerate(self._layers):
            q, k, v = layer.qkv(x).split_with_sizes(self._widths, 1)
            ops.write_cache(ops.rotate_heads(k, turns, layer.k_norm), v, batch.slots, cache, index)
            q = ops.rotate_heads(q, turns, layer.q_norm)
            x = layer.attended(ops.paged_attention(q, batch.own_keys, cache, index), x)
            x = layer.contract(ops.gated_silu(layer.expand(x)), x)
        if not len(batch.scored_rows):
            return x.new_empty(0, self._config.vocab_size)
        return self._logits(x.index_select(0, batch.scored_rows))


def _rotation_rates(config: DecoderConfig) -> Tensor:
    rope = config.rope
    rates: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    if rope["rope_type"] == "default":
        return rates
    # Llama 3 slows the rotations that made few turns in its original context, and blends in between.
    turns = rates * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(
        0, 1
    )
    blended: Tensor = rates * (kept + (1 - kept) / rope["factor"])
    return blended
