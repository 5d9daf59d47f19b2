"""pyannote's segmentation 3.0 (Plaquet and Bredin, 2023), which says who of up to three speaks in each frame.

A bank of band-pass filters and two convolutions feed four bidirectional LSTM layers. The speakers of one
window have nothing to do with those of the next.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.speaker.config import WINDOW_SAMPLES
from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import indices, upload_padded

_FILTERS = "/sincnet/conv1d.0/Concat_2_output_0"  # as the ONNX export has computed them
_FILTER_STRIDE, _POOL = 10, 3
# The filters read rows of this many samples, one for each stride. Wider rows mean fewer taps to look up.
_ROW_SAMPLES = 90
_NORM_EPSILON = 1e-5
_GATE_ORDER = [0, 2, 3, 1]  # where ONNX has PyTorch's gates
# The model scores nobody, each speaker alone, and each pair. These are the speakers in each class.
_CLASSES = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1))


class Segmentation:
    """Gives each frame of each window the probability that each of its three speakers is speaking."""

    def __init__(self, path: Path, ops: Backend) -> None:
        import onnx  # Few processes need it, and it takes a while.

        graph = onnx.load(path, load_external_data=False).graph
        weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
        self._device = ops.device
        self._norms = [
            [weights[f"sincnet.{name}.{part}"].to(ops.device) for part in ("weight", "bias")]
            for name in ("wav_norm1d", "norm1d.0", "norm1d.1", "norm1d.2")
        ]
        self._build_convolutions(weights, ops)
        self._lstms = []
        for node in graph.node:
            if node.op_type == "LSTM":
                from_input, from_hidden, biases = (weights[name] for name in node.input[1:4])
                parts = from_input, from_hidden, biases.unflatten(1, (2, -1)).sum(1)
                reordered = (part.unflatten(1, (4, -1))[:, _GATE_ORDER].flatten(1, 2) for part in parts)
                self._lstms.append(ops.bidirectional_lstm(*reordered))
        matrices = [weights[node.input[1]].T for node in graph.node if node.op_type == "MatMul"]
        layers = [
            LinearWeights(matrix, weights[f"{name}.bias"], keep_float32=True)
            for matrix, name in zip(matrices, ("linear.0", "linear.1", "classifier"), strict=True)
        ]
        *self._hidden, self._classifier = (ops.linear(lambda layer=layer: layer) for layer in layers)  # type: ignore[misc]
        self._classes = torch.tensor(_CLASSES, dtype=torch.float32, device=ops.device)

    def _build_convolutions(self, weights: dict[str, Tensor], ops: Backend) -> None:
        """Each comes with its table of sources, which is the same for all windows."""
        filters = weights[_FILTERS][:, 0]
        rows = (WINDOW_SAMPLES - filters.shape[1]) // _FILTER_STRIDE + 1
        filters = F.pad(filters, (0, -filters.shape[1] % _ROW_SAMPLES)).unflatten(1, (-1, _ROW_SAMPLES))
        sources = np.arange(rows)[:, None] + np.arange(filters.shape[1]) * (_ROW_SAMPLES // _FILTER_STRIDE)
        layers = [(filters, filters.new_zeros(len(filters)), sources)]
        for name in ("sincnet.conv1d.1", "sincnet.conv1d.2"):
            weight = weights[f"{name}.weight"].transpose(1, 2)
            rows = rows // _POOL - weight.shape[1] + 1
            sources = np.arange(rows)[:, None] + np.arange(weight.shape[1])
            layers.append((weight, weights[f"{name}.bias"], sources))
        self._convolutions = [
            (ops.convolution(weight, bias, relu=False), indices(sources, ops.device))
            for weight, bias, sources in layers
        ]

    def __call__(self, windows: Sequence[NDArray[np.float32]]) -> Tensor:
        """A row for each window, which has three values for each frame. A short window is padded."""
        x = torch.cat([self._features(each) for each in upload_padded(windows, WINDOW_SAMPLES, self._device)])
        for lstm in self._lstms:
            x = lstm(x, len(x) // len(windows))
        for layer in self._hidden:
            x = F.leaky_relu_(layer(x))
        return (self._classifier(x).softmax(1) @ self._classes).view(len(windows), -1)

    def _features(self, samples: Tensor) -> Tensor:
        samples = F.pad(_normalise(samples, *self._norms[0]), (0, _ROW_SAMPLES))
        x = samples.unfold(0, _ROW_SAMPLES, _FILTER_STRIDE).contiguous()
        for index, (convolution, sources) in enumerate(self._convolutions):
            x = convolution(x, sources[: len(sources) // _POOL * _POOL])
            x = (x if index else x.abs_()).unflatten(0, (-1, _POOL))
            x = F.leaky_relu_(_normalise(x[:, 0].maximum(x[:, 1]).maximum(x[:, 2]), *self._norms[index + 1]))
        return x


def _normalise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """An instance norm, which goes over time."""
    centred = x - x.mean(0)
    return torch.addcmul(bias, centred, (centred.square().mean(0) + _NORM_EPSILON).rsqrt() * weight)
