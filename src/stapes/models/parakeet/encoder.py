"""The FastConformer encoder."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.layers import LayerReader, stem_batches
from stapes.models.parakeet.alignment import AlignmentHeads, attention_centres
from stapes.models.parakeet.config import SUBSAMPLING, WINDOW_SAMPLES, EncoderConfig, encoder_rows
from stapes.models.parakeet.features import Features
from stapes.models.prompt import Audio
from stapes.models.transducer import Encoded
from stapes.ops.backend import SPARE_POSITIONS, Activation, Backend, Linear, LinearWeights, halved_frames
from stapes.ops.reference import apply_norm

_POSITION_BASE = 10000.0
_BATCH_NORM_EPSILON = 1e-5


def projection(
    read: LayerReader,
    name: str,
    shape: tuple[int, ...],
    *,
    norm: str | None = None,
    activation: Activation | None = None,
    adjust: Callable[[LinearWeights], LinearWeights] = lambda weights: weights,
    recipe: object = None,
    many_rows: bool = True,
    inner: bool = False,
) -> Linear:
    """A linear layer or a pointwise convolution, whose weights `adjust` may rearrange or scale.

    `recipe` is whatever of the config `adjust` depends on, for the weight cache's key.
    """

    def load() -> LinearWeights:
        weight = read.get(f"{name}.weight", *shape).flatten(1)
        bias = None if name.endswith(read.unbiased) else read.get(f"{name}.bias", shape[0]).float()
        before = read.norm(norm) if norm else None
        return adjust(LinearWeights(weight, bias, before, activation, many_rows=many_rows, inner=inner))

    return read.ops.linear(load, repr((read.prefix, name, shape, read.unbiased, recipe)))


def _scaled(weights: LinearWeights, factor: float) -> LinearWeights:
    bias = None if weights.bias is None else weights.bias * factor
    return replace(weights, weight=weights.weight.float() * factor, bias=bias)


class _Stem:
    """Three convolutions with stride 2 over frames and bins, which leave one row for every 80 ms."""

    def __init__(self, read: LayerReader, config: EncoderConfig) -> None:
        self._ops, self._bins = read.ops, config.num_mel_bins
        channels, bins = config.subsampling_conv_channels, config.num_mel_bins // SUBSAMPLING
        self._filters = [_filters(read, f"layers.{index}", channels) for index in (0, 2, 5)]
        self._mixers = [
            projection(read, f"layers.{index}", (channels, channels, 1, 1), activation="relu", inner=True)
            for index in (3, 6)
        ]
        scale = config.hidden_size**0.5 if config.scale_input else 1.0

        def channels_last(weights: LinearWeights) -> LinearWeights:
            weight = weights.weight.unflatten(1, (channels, bins)).transpose(1, 2).flatten(1)
            return _scaled(replace(weights, weight=weight), scale)

        shape = (config.hidden_size, channels * bins)
        self.linear = projection(read, "linear", shape, adjust=channels_last, recipe=(channels, scale))

    def __call__(self, features: Tensor, frames: list[int]) -> Tensor:
        """The input to `linear`, for clips that lie end to end."""
        x = self._mixers[0](self._ops.halve_twice(features, frames, *self._filters[:2]))
        x = self._mixers[1](self._ops.halve(x, halved_frames(halved_frames(frames)), self._filters[2]))
        return x.view(-1, self._bins // SUBSAMPLING * x.shape[1])


def _filters(read: LayerReader, name: str, channels: int) -> Tensor:
    taps = read.get(f"{name}.weight", channels, 1, 3, 3).flatten(1).T
    return read.on_device(torch.cat([taps, read.get(f"{name}.bias", channels)[None]]))


class _Layer:
    """Half a feed-forward block, attention, a convolution, the other half, and a norm."""

    def __init__(
        self, read: LayerReader, config: EncoderConfig, sinusoids: Tensor, alignment_head: int | None
    ) -> None:
        width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self._ops, self._head_size, self._alignment_head = read.ops, width // heads, alignment_head
        self._feed_forwards = [
            (
                projection(
                    read,
                    f"{name}.linear1",
                    (inner, width),
                    norm=f"norm_{name}",
                    activation="silu",
                    inner=True,
                ),
                projection(
                    read, f"{name}.linear2", (width, inner), adjust=lambda weights: _scaled(weights, 0.5)
                ),
            )
            for name in ("feed_forward1", "feed_forward2")
        ]

        # The queries come with the bias for keys, so the bias for positions is what that leaves.
        for_keys, for_positions = (
            read.get(f"self_attn.bias_{name}", heads, self._head_size).float().flatten() for name in "uv"
        )
        self._position_bias = read.on_device(for_positions - for_keys)

        def load_qkv() -> LinearWeights:
            names = [f"self_attn.{part}_proj" for part in "qkv"]
            weight = torch.cat([read.get(f"{name}.weight", width, width) for name in names])
            bias = torch.cat([for_keys, for_keys.new_zeros(2 * width)])
            if config.attention_bias:
                bias += torch.cat([read.get(f"{name}.bias", width) for name in names])
            return LinearWeights(weight, bias, read.norm("norm_self_att"), many_rows=True, inner=True)

        self._qkv = read.ops.linear(load_qkv, repr((read.prefix, "qkv", width, read.unbiased)))
        self._out_proj = projection(read, "self_attn.o_proj", (width, width))
        # They do not depend on the audio.
        self._positions = projection(read, "self_attn.relative_k_proj", (width, width))(
            sinusoids
        ).T.contiguous()

        self._gate = projection(
            read, "conv.pointwise_conv1", (2 * width, width, 1), norm="norm_conv", inner=True
        )
        self._taps, self._tap_bias = _with_batch_norm(read, config)
        self._mix = projection(read, "conv.pointwise_conv2", (width, width, 1))
        self._norm = read.norm("norm_out").on(read.ops.device)

    def __call__(self, x: Tensor, offsets: Tensor, centres: list[Tensor]) -> Tensor:
        """If the layer has an alignment head, it adds where that looks to `centres`."""
        (up, down), (last_up, last_down) = self._feed_forwards
        x = down(up(x), x)
        q, k, v = self._qkv(x).chunk(3, 1)
        attended = self._ops.relative_attention(
            q, k, v, self._positions, self._position_bias, offsets, self._head_size
        )
        if (head := self._alignment_head) is not None:
            own = slice(head * self._head_size, (head + 1) * self._head_size)
            positions, bias = self._positions[own], self._position_bias[own]
            centres.append(attention_centres(q[:, own], k[:, own], positions, bias, offsets))
        x = self._out_proj(attended, x)
        x = self._mix(self._ops.gated_depthwise(self._gate(x), self._taps, self._tap_bias, offsets), x)
        return apply_norm(last_down(last_up(x), x), self._norm)


def _with_batch_norm(read: LayerReader, config: EncoderConfig) -> tuple[Tensor, Tensor]:
    """The depthwise convolution's taps and bias, with the batch norm after it folded in."""
    width = config.hidden_size
    weight, bias, mean, variance = (
        read.get(f"conv.norm.{name}", width).float()
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    if config.convolution_bias:
        mean = mean - read.get("conv.depthwise_conv.bias", width)
    # Dummy weights may give a variance below zero.
    gain = weight / (variance.abs() + _BATCH_NORM_EPSILON).sqrt()
    taps = read.get("conv.depthwise_conv.weight", width, 1, config.conv_kernel_size)[:, 0].T
    return read.on_device(taps * gain), read.on_device(bias - mean * gain)


def _sinusoids(width: int) -> Tensor:
    """A row for each distance from a query back to a key, the furthest first. Sines and cosines alternate."""
    reach = encoder_rows(WINDOW_SAMPLES) + SPARE_POSITIONS
    rates = 1 / _POSITION_BASE ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    angles = torch.arange(reach, -reach - 1, -1, dtype=torch.float32)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class FastConformer:
    def __init__(
        self,
        config: EncoderConfig,
        checkpoint: Checkpoint,
        ops: Backend,
        alignment: AlignmentHeads | None = None,
    ) -> None:
        unbiased: tuple[str, ...] = ("relative_k_proj",)
        if not config.attention_bias:  # Despite its name, it covers the feed-forward blocks too.
            unbiased += ("_proj", "linear1", "linear2")
        if not config.convolution_bias:
            unbiased += ("pointwise_conv1", "pointwise_conv2")
        read = LayerReader(checkpoint, ops, config.hidden_size, "encoder.subsampling.")
        self._device = ops.device
        self._features = Features(config.num_mel_bins, ops)
        self._stem = _Stem(read, config)
        sinusoids = read.on_device(_sinusoids(config.hidden_size))
        self._alignment, heads = alignment, dict(alignment.heads if alignment else ())
        self._layers = [
            _Layer(
                replace(read, prefix=f"encoder.layers.{index}.", unbiased=unbiased),
                config,
                sinusoids,
                heads.get(index),
            )
            for index in range(config.num_hidden_layers)
        ]

    def in_layers(self, clips: Sequence[Audio]) -> Generator[None, None, Encoded]:
        samples = [clip.samples for clip in clips]
        parts = [
            self._stem(*self._features(samples[batch])) for batch in stem_batches(len(clips), self._device)
        ]
        offsets = torch.tensor([0, *accumulate(encoder_rows(len(each)) for each in samples)])
        x = self._stem.linear(torch.cat(parts))
        centres: list[Tensor] = []
        for layer in self._layers:
            yield
            x = layer(x, offsets, centres)
        return Encoded(x, self._alignment.shifts(centres) if self._alignment else None)
