"""Fun-ASR-Nano's encoder and adaptor."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.fun_asr.ctc import CtcTimer, CtcVocabulary
from stapes.models.fun_asr.family import BINS, STACKED_FRAMES, AdaptorConfig, EncoderConfig, FunAsrFamily
from stapes.models.fun_asr.features import FilterBank
from stapes.models.layers import LayerReader, sinusoids
from stapes.models.model import Encoded
from stapes.models.prompt import Audio
from stapes.ops.backend import Backend
from stapes.ops.devices import upload


class _FeedForward:
    def __init__(self, read: LayerReader, name: str, inner: int) -> None:
        self._expand = read.linear(
            f"{name}.feed_forward.w_1", outputs=inner, norm=f"{name}.norm2", many_rows=True, split="outputs"
        )
        self._contract = read.linear(f"{name}.feed_forward.w_2", inputs=inner, many_rows=True, split="inputs")

    def __call__(self, x: Tensor) -> Tensor:
        return self._contract(self._expand(x).relu_(), x)


class _MemoryLayer:
    """Attention, plus a convolution over its values."""

    def __init__(
        self, read: LayerReader, name: str, config: EncoderConfig, inputs: int | None = None
    ) -> None:
        read.ops.group.own_heads(config.attention_heads, "attention heads of the encoder")
        self._ops, self._width, self._head_size = read.ops, read.width, read.width // config.attention_heads
        attention = f"{name}.self_attn"
        self._qkv = read.linear(
            f"{attention}.linear_q_k_v",
            outputs=3 * read.width,
            inputs=inputs,
            norm=f"{name}.norm1",
            many_rows=True,
            split="outputs",
            stacked=3,
        )
        self._attended = read.linear(f"{attention}.linear_out", many_rows=True, split="inputs")
        taps = read.get(f"{attention}.fsmn_block.weight", read.width, 1, config.kernel_size)
        self._taps = read.on_device(taps[read.ops.group.share(read.width), 0].T)
        self._taps[config.kernel_size // 2] += 1  # The values themselves are added too.
        self._feed_forward = _FeedForward(read, name, config.linear_units)

    def __call__(self, x: Tensor, rows: list[int], offsets: Tensor) -> Tensor:
        q, k, v = self._qkv(x).chunk(3, 1)
        memory = torch.cat([self._ops.depthwise(own, self._taps) for own in v.split(rows)])
        memory = self._ops.group.side_by_side(memory, self._width)
        if x.shape == memory.shape:  # The first layer changes the width, and so has no residual.
            memory += x
        return self._feed_forward(
            self._attended(self._ops.attention(q, k, v, offsets, None, self._head_size), memory)
        )


class _AdaptorLayer:
    def __init__(self, read: LayerReader, name: str, heads: int) -> None:
        read.ops.group.own_heads(heads, "attention heads of the adaptor")
        self._ops, self._head_size = read.ops, read.width // heads
        projections = (f"{name}.self_attn.linear_{part}" for part in "qkv")
        self._qkv = read.linear(*projections, norm=f"{name}.norm1", many_rows=True, split="outputs")
        self._attended = read.linear(f"{name}.self_attn.linear_out", many_rows=True, split="inputs")
        self._feed_forward = _FeedForward(read, name, read.width // 4)

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        q, k, v = self._qkv(x).chunk(3, 1)
        return self._feed_forward(
            self._attended(self._ops.attention(q, k, v, offsets, None, self._head_size), x)
        )


class _Adaptor:
    """From the encoder's rows, before their last norm. The CTC head has one of its own."""

    def __init__(self, encoder: LayerReader, name: str, config: AdaptorConfig, outputs: int) -> None:
        self._widen = replace(encoder, prefix="").linear(
            f"{name}.linear1",
            outputs=config.ffn_dim,
            norm=f"{encoder.prefix}tp_norm",
            many_rows=True,
            split="outputs",
        )
        read = replace(encoder, prefix=f"{name}.", width=outputs, epsilon=1e-12)
        self._narrow = read.linear("linear2", inputs=config.ffn_dim, many_rows=True, split="inputs")
        self._blocks = [
            _AdaptorLayer(read, f"blocks.{i}", config.attention_heads) for i in range(config.n_layer)
        ]

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        x = self._narrow(self._widen(x).relu_())
        for block in self._blocks:
            x = block(x, offsets)
        return x


class FunAsrEncoder:
    def __init__(self, family: FunAsrFamily, checkpoint: Checkpoint, ops: Backend) -> None:
        config = family.encoder
        self._gain, self._kept = config.output_size**0.5, family.adaptor.kept
        self._features = FilterBank(ops)
        read = LayerReader(checkpoint, ops, config.output_size, "audio_encoder.")
        self._lower = [_MemoryLayer(read, "encoders0.0", config, STACKED_FRAMES * BINS)]
        self._lower += [_MemoryLayer(read, f"encoders.{i}", config) for i in range(config.num_blocks - 1)]
        norm = read.norm("after_norm")
        self._between = read.on_device(norm.weight), read.on_device(norm.bias), norm.epsilon
        self._upper = [_MemoryLayer(read, f"tp_encoders.{i}", config) for i in range(config.tp_blocks)]
        self._adaptor = _Adaptor(read, "audio_adaptor", family.adaptor, family.hidden_size)
        self._ctc = None
        # Some copies of the checkpoint declare this head and lack it.
        if family.ctc is not None and checkpoint.has("ctc.ctc_lo.weight"):
            vocabulary = CtcVocabulary(family.files.require("multilingual.tiktoken"))
            timer = CtcTimer(
                replace(read, prefix="ctc."), family.ctc_classes, vocabulary, family.prompts().token_bytes
            )
            self._ctc = _Adaptor(read, "ctc_decoder", family.ctc, config.output_size), timer

    def __call__(self, clips: list[Audio]) -> Encoded:
        features = [self._features(clip.samples) for clip in clips]
        rows = [len(own) for own in features]
        offsets = torch.tensor([0, *accumulate(rows)])
        positions = torch.cat([sinusoids(1 + torch.arange(len(own)), own.shape[1]) for own in features])
        x = torch.cat(features) * self._gain + upload(positions, features[0].device)
        for layer in self._lower:
            x = layer(x, rows, offsets)
        x = F.layer_norm(x, x.shape[1:], *self._between)
        for layer in self._upper:
            x = layer(x, rows, offsets)
        kept = torch.cat([own[: self._kept(len(own))] for own in self._adaptor(x, offsets).split(rows)])
        timers = [
            partial(self._times, own, len(clip.samples))
            for own, clip in zip(x.split(rows), clips, strict=True)
        ]
        return Encoded(kept, timers=timers if self._ctc else ())

    def _times(self, x: Tensor, samples: int, tokens: list[int]) -> list[int]:
        assert self._ctc is not None
        adaptor, timer = self._ctc
        return timer.times(adaptor(x, torch.tensor([0, len(x)])), samples, tokens)
