"""Fun-ASR-Nano's encoder and adaptor."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.fun_asr.config import BINS, STACKED_FRAMES, AdaptorConfig, EncoderConfig, FunAsrConfig
from stapes.models.fun_asr.ctc import CtcAligner, CtcTokenizers
from stapes.models.fun_asr.features import FilterBank
from stapes.models.layers import LayerReader, sinusoids
from stapes.models.model import Encoded
from stapes.models.prompt import Audio
from stapes.ops.backend import Backend
from stapes.ops.devices import upload

_ADAPTOR_EPSILON = 1e-12  # FunASR's adaptor does not use PyTorch's default for its norms.


class _FeedForward:
    def __init__(self, read: LayerReader, name: str, inner: int) -> None:
        self._fc1 = read.linear(
            f"{name}.feed_forward.w_1", outputs=inner, norm=f"{name}.norm2", many_rows=True, split="outputs"
        )
        self._fc2 = read.linear(f"{name}.feed_forward.w_2", inputs=inner, many_rows=True, split="inputs")

    def __call__(self, x: Tensor) -> Tensor:
        return self._fc2(self._fc1(x).relu_(), x)


class _SanmLayer:
    """FunASR's SAN-M layer: self-attention, plus a memory block that convolves the values over time."""

    def __init__(
        self, read: LayerReader, name: str, config: EncoderConfig, inputs: int | None = None
    ) -> None:
        read.ops.group.local_heads(config.attention_heads, "attention heads of the encoder")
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
        self._out_proj = read.linear(f"{attention}.linear_out", many_rows=True, split="inputs")
        taps = read.get(f"{attention}.fsmn_block.weight", read.width, 1, config.kernel_size)
        self._taps = read.on_device(taps[read.ops.group.shard(read.width), 0].T)
        self._taps[config.kernel_size // 2] += 1  # The values themselves are added too.
        self._feed_forward = _FeedForward(read, name, config.linear_units)

    def __call__(self, x: Tensor, rows: list[int], offsets: Tensor) -> Tensor:
        q, k, v = self._qkv(x).chunk(3, 1)
        memory = torch.cat([self._ops.depthwise(part, self._taps) for part in v.split(rows)])
        memory = self._ops.group.gather_columns(memory, self._width)
        if x.shape == memory.shape:  # The first layer changes the width, and so has no residual.
            memory += x
        attended = self._ops.attention(q, k, v, offsets, None, self._head_size)
        return self._feed_forward(self._out_proj(attended, memory))


class _AdaptorLayer:
    def __init__(self, read: LayerReader, name: str, heads: int) -> None:
        read.ops.group.local_heads(heads, "attention heads of the adaptor")
        self._ops, self._head_size = read.ops, read.width // heads
        projections = (f"{name}.self_attn.linear_{part}" for part in "qkv")
        self._qkv = read.linear(*projections, norm=f"{name}.norm1", many_rows=True, split="outputs")
        self._out_proj = read.linear(f"{name}.self_attn.linear_out", many_rows=True, split="inputs")
        self._feed_forward = _FeedForward(read, name, read.width // 4)

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        q, k, v = self._qkv(x).chunk(3, 1)
        attended = self._ops.attention(q, k, v, offsets, None, self._head_size)
        return self._feed_forward(self._out_proj(attended, x))


class _Adaptor:
    """Projects the encoder's rows for the decoder or for the CTC head, each of which has an adaptor.

    The encoder's last norm is fused into the first projection.
    """

    def __init__(self, encoder: LayerReader, name: str, config: AdaptorConfig, outputs: int) -> None:
        self._linear1 = replace(encoder, prefix="").linear(
            f"{name}.linear1",
            outputs=config.ffn_dim,
            norm=f"{encoder.prefix}tp_norm",
            many_rows=True,
            split="outputs",
        )
        read = replace(encoder, prefix=f"{name}.", width=outputs, epsilon=_ADAPTOR_EPSILON)
        self._linear2 = read.linear("linear2", inputs=config.ffn_dim, many_rows=True, split="inputs")
        self._blocks = [
            _AdaptorLayer(read, f"blocks.{i}", config.attention_heads) for i in range(config.n_layer)
        ]

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        x = self._linear2(self._linear1(x).relu_())
        for block in self._blocks:
            x = block(x, offsets)
        return x


class FunAsrEncoder:
    """The SenseVoice encoder and the adaptor. Given `ctc_tokenizers`, it loads the CTC head too."""

    def __init__(
        self, config: FunAsrConfig, checkpoint: Checkpoint, ops: Backend, ctc_tokenizers: CtcTokenizers | None
    ) -> None:
        encoder = config.encoder
        self._input_scale, self._output_rows = encoder.output_size**0.5, config.adaptor.output_rows
        self._features = FilterBank(ops)
        read = LayerReader(checkpoint, ops, encoder.output_size, "audio_encoder.")
        self._lower = [_SanmLayer(read, "encoders0.0", encoder, STACKED_FRAMES * BINS)]
        self._lower += [_SanmLayer(read, f"encoders.{i}", encoder) for i in range(encoder.num_blocks - 1)]
        norm = read.norm("after_norm")
        self._after_norm = read.on_device(norm.weight), read.on_device(norm.bias), norm.epsilon
        self._upper = [_SanmLayer(read, f"tp_encoders.{i}", encoder) for i in range(encoder.tp_blocks)]
        self._adaptor = _Adaptor(read, "audio_adaptor", config.adaptor, config.hidden_size)
        self._ctc = None
        if config.ctc is not None and ctc_tokenizers is not None:
            aligner = CtcAligner(replace(read, prefix="ctc."), config.ctc_classes, ctc_tokenizers)
            self._ctc = _Adaptor(read, "ctc_decoder", config.ctc, encoder.output_size), aligner

    def __call__(self, clips: list[Audio]) -> Encoded:
        features = [self._features(clip.samples) for clip in clips]
        rows = [len(part) for part in features]
        offsets = torch.tensor([0, *accumulate(rows)])
        positions = torch.cat([sinusoids(1 + torch.arange(len(part)), part.shape[1]) for part in features])
        x = torch.cat(features) * self._input_scale + upload(positions, features[0].device)
        for layer in self._lower:
            x = layer(x, rows, offsets)
        x = F.layer_norm(x, x.shape[1:], *self._after_norm)
        for layer in self._upper:
            x = layer(x, rows, offsets)
        adapted = self._adaptor(x, offsets).split(rows)
        kept = torch.cat([part[: self._output_rows(len(part))] for part in adapted])
        if self._ctc is None:
            return Encoded(kept)
        aligners = [
            partial(self._align, part, len(clip.samples))
            for part, clip in zip(x.split(rows), clips, strict=True)
        ]
        return Encoded(kept, aligners=aligners, aligner_bytes=x.nbytes)

    def _align(self, x: Tensor, samples: int, tokens: list[int]) -> list[int]:
        assert self._ctc is not None
        adaptor, aligner = self._ctc
        return aligner.align(adaptor(x, torch.tensor([0, len(x)])), samples, tokens)
