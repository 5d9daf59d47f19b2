"""CAM++ (Wang et al., 2023), which turns a clip into a unit vector for its voice.

A few 3 by 3 convolutions over the spectrogram are followed by densely connected layers along time. Each of
those is masked by a summary of the clip. The mean and deviation over time then give the vector.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.mel import KaldiFilterBank
from stapes.models.speaker.config import MAX_CLIP_SAMPLES
from stapes.ops.backend import Activation, Backend, Convolution, Linear, LinearWeights
from stapes.ops.devices import indices, upload

Weights = Mapping[str, Tensor]

# The shape of the published models and of their features.
_BINS, _FRAME_SAMPLES, _HOP_SAMPLES = 80, 400, 160
_BLOCKS = ((12, 1), (24, 2), (16, 2))  # the layers of each, and their dilation
_SEGMENT_ROWS = 100  # A mask goes by the mean of the clip, and by that of so many rows.
_NORM_EPSILON = 1e-5


def _batch_norm(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    """The scale and the shift of each channel."""
    scale = (weights[f"{name}.running_var"] + _NORM_EPSILON).rsqrt() * weights.get(f"{name}.weight", 1)
    return scale, weights.get(f"{name}.bias", 0) - weights[f"{name}.running_mean"] * scale


def _with_norm(weights: Weights, layer: str, norm: str) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a layer, with the batch norm that follows it folded in."""
    weight, (scale, shift) = weights[f"{layer}.weight"], _batch_norm(weights, norm)
    return weight * scale.view(-1, *[1] * (weight.ndim - 1)), shift


class _Front:
    """The convolutions over one clip's spectrogram. Its rows go frame by frame, and bin by bin in those."""

    def __init__(self, weights: Weights, ops: Backend) -> None:
        def convolution(layer: str, norm: str, *, relu: bool = True) -> Convolution:
            weight, bias = _with_norm(weights, f"head.{layer}", f"head.{norm}")
            return ops.convolution(weight.permute(0, 3, 2, 1).flatten(1, 2), bias, relu=relu)

        def stage(name: str) -> list[Convolution]:
            parts = [(f"{name}.{block}", index) for block in (0, 1) for index in (1, 2)]
            layers = [convolution(f"{block}.conv{i}", f"{block}.bn{i}") for block, i in parts]
            return [convolution(f"{name}.0.shortcut.0", f"{name}.0.shortcut.1", relu=False), *layers]

        self._first, self._last = convolution("conv1", "bn1"), convolution("conv2", "bn2")
        self._stages = [stage("layer1"), stage("layer2")]
        # A clip takes the beginning of each table.
        shapes = [(_BINS >> halvings, stride) for halvings in range(3) for stride in (1, 2)]
        self._tables = {shape: indices(self._table(*shape), ops.device) for shape in shapes}

    @staticmethod
    def _table(bins: int, stride: int) -> NDArray[np.int64]:
        """The rows under a 3 by 3 filter that moves by `stride` bins, for the longest clip."""
        frames, across = np.arange(MAX_CLIP_SAMPLES // _HOP_SAMPLES), np.arange(0, bins, stride)
        frame = frames[:, None, None] + np.repeat([-1, 0, 1], 3)
        bin_ = across[:, None] + np.tile([-1, 0, 1], 3)
        return np.where((bin_ >= 0) & (bin_ < bins), frame * bins + bin_, -1).reshape(-1, 9)

    def __call__(self, levels: Tensor) -> Tensor:
        frames, bins = levels.shape

        def sources(stride: int) -> Tensor:
            return self._tables[bins, stride][: frames * bins // stride]

        x = self._first(levels.reshape(-1, 1), sources(1))
        for shortcut, first, second, third, fourth in self._stages:
            x, skipped = first(x, sources(2)), shortcut(x, sources(2)[:, 4:5])
            bins //= 2
            x = second(x, sources(1), skipped)
            x = fourth(third(x, sources(1)), sources(1), x)
        return self._last(x, sources(2)).view(frames, -1)


class _Layout(NamedTuple):
    """Where the packed clips lie among the rows of the dense layers."""

    context: Tensor  # [segments, rows]: its product with the rows gives each segment's summary
    segments: Tensor  # the segment of each row
    neighbours: dict[int, Tensor]  # by dilation: the rows under a filter of three taps


def _taps(lengths: Sequence[int], offsets: Sequence[int], stride: int = 1) -> NDArray[np.int64]:
    """The rows under a filter along time, which reads zeros past the ends of each clip."""
    tables, start = [], 0
    for length in lengths:
        rows = np.arange(0, length, stride)[:, None] + offsets
        tables.append(np.where((rows >= 0) & (rows < length), start + rows, -1))
        start += length
    return np.concatenate(tables)


def _layout(lengths: Sequence[int], device: torch.device) -> _Layout:
    clips = np.repeat(np.arange(len(lengths)), lengths)
    is_first = np.concatenate([np.arange(length) % _SEGMENT_ROWS == 0 for length in lengths])
    segments = is_first.cumsum() - 1
    members = segments[is_first, None] == segments, clips[is_first, None] == clips
    context = sum(member / member.sum(1, keepdims=True) for member in members)
    neighbours = {step: indices(_taps(lengths, (-step, 0, step)), device) for _, step in _BLOCKS}
    return _Layout(upload(torch.tensor(context).float(), device), indices(segments, device), neighbours)


def _linear(
    ops: Backend, weight: Tensor, bias: Tensor | None, activation: Activation | None, *, small: bool = False
) -> Linear:
    layer = LinearWeights(weight.flatten(1), bias, None, activation, keep_float32=small, many_rows=not small)
    return ops.linear(lambda: layer)


class _NormRelu:
    def __init__(self, weights: Weights, name: str, ops: Backend) -> None:
        self._scale, self._shift = (part.to(ops.device) for part in _batch_norm(weights, f"{name}.batchnorm"))

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._shift, x, self._scale).relu_()


class _DenseLayer:
    """Reads all the channels so far, and gives a few more."""

    def __init__(self, weights: Weights, name: str, dilation: int, ops: Backend) -> None:
        self._dilation, self._norm = dilation, _NormRelu(weights, f"{name}.nonlinear1", ops)
        narrow = _with_norm(weights, f"{name}.linear1", f"{name}.nonlinear2.batchnorm")
        self._narrow = _linear(ops, *narrow, "relu")
        local = weights[f"{name}.cam_layer.linear_local.weight"].transpose(1, 2)
        self._local = ops.convolution(local, local.new_zeros(len(local)), relu=False)
        hidden, output = (
            (weights[f"{name}.cam_layer.linear{i}.weight"], weights[f"{name}.cam_layer.linear{i}.bias"])
            for i in (1, 2)
        )
        self._mask = _linear(ops, *hidden, "relu", small=True), _linear(ops, *output, None, small=True)
        self.outputs = len(local)

    def __call__(self, x: Tensor, layout: _Layout, out: Tensor) -> None:
        narrow = self._narrow(self._norm(x))
        masks = self._mask[1](self._mask[0](layout.context @ narrow)).sigmoid_()
        local = self._local(narrow, layout.neighbours[self._dilation])
        torch.mul(local, masks.index_select(0, layout.segments), out=out)


class _DenseBlock:
    def __init__(self, weights: Weights, number: int, layers: int, dilation: int, ops: Backend) -> None:
        names = [f"xvector.block{number}.tdnnd{index + 1}" for index in range(layers)]
        self._layers = [_DenseLayer(weights, name, dilation, ops) for name in names]
        self._norm = _NormRelu(weights, f"xvector.transit{number}.nonlinear", ops)
        self._halve = _linear(ops, weights[f"xvector.transit{number}.linear.weight"], None, None)

    def __call__(self, x: Tensor, layout: _Layout) -> Tensor:
        width = x.shape[1]
        x = F.pad(x, (0, sum(layer.outputs for layer in self._layers)))
        for layer in self._layers:
            layer(x[:, :width], layout, x[:, width : width + layer.outputs])
            width += layer.outputs
        return self._halve(self._norm(x))


class CamPlusPlus:
    """Computes one speaker embedding for each clip."""

    def __init__(self, weights: Weights, ops: Backend) -> None:
        self._device = ops.device
        povey = torch.hann_window(_FRAME_SAMPLES, periodic=False, dtype=torch.float32) ** 0.85
        self._levels = KaldiFilterBank(_BINS, povey, _HOP_SAMPLES, ops)
        self._front = _Front(weights, ops)
        weight, bias = _with_norm(weights, "xvector.tdnn.linear", "xvector.tdnn.nonlinear.batchnorm")
        # The checkpoint has the inputs channel by channel, and the front gives them bin by bin.
        weight = weight.unflatten(1, (-1, _BINS // 8)).permute(0, 3, 2, 1).flatten(2)
        self._first = ops.convolution(weight, bias, relu=True)
        self._blocks = [_DenseBlock(weights, index + 1, *shape, ops) for index, shape in enumerate(_BLOCKS)]
        self._norm = _NormRelu(weights, "xvector.out_nonlinear", ops)
        output = _with_norm(weights, "xvector.dense.linear", "xvector.dense.nonlinear.batchnorm")
        self._output = _linear(ops, *output, None, small=True)

    def __call__(self, clips: Sequence[NDArray[np.float32]]) -> Tensor:
        levels = [self._levels(clip) for clip in clips]
        frames = [len(each) for each in levels]
        x = torch.cat([self._front(each - each.mean(0)) for each in levels])
        x = self._first(x, indices(_taps(frames, range(-2, 3), stride=2), self._device))
        lengths = [(count + 1) // 2 for count in frames]
        layout = _layout(lengths, self._device)
        for block in self._blocks:
            x = block(x, layout)
        statistics = []
        for rows in self._norm(x).split(lengths):
            mean = rows.mean(0)
            deviation = (rows - mean).square_().sum(0).div_(max(len(rows) - 1, 1)).sqrt_()
            statistics.append(torch.cat([mean, deviation]))
        return F.normalize(self._output(torch.stack(statistics)))
