"""Calibration: each layer is quantised only once it has seen a sample of its input."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from stapes.ops.backend import Backend, Linear, LinearWeights, Result
from stapes.ops.cache import PagedCache, PagedKeys


class CalibratingBackend:
    """Wraps a back end. Build a model on it, run one forward pass, then call `finish`.

    A layer's sample has passed through the int8 layers before it, so it is the same at any thread count.
    """

    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._layers: list[_LazyLinear] = []
        self._is_finished = False

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, attribute := getattr(self._ops, name))
        return attribute

    def linear(self, load: Callable[[], LinearWeights], key: str = "") -> Linear:
        self._layers.append(layer := _LazyLinear(self._ops, load, key))
        return layer

    def decode(
        self, layers: Callable[..., Result], x: Tensor, cache: PagedCache, *inputs: Tensor | PagedKeys
    ) -> Result:
        if self._is_finished:
            return self._ops.decode(layers, x, cache, *inputs)
        return layers(x, cache, *inputs)  # A layer that is being calibrated reads its input in NumPy.

    def finish(self) -> None:
        """Build the layers that the pass did not reach. Otherwise a request would become their sample."""
        for layer in self._layers:
            if layer.built is None:
                layer.built = self._ops.linear(layer.load, layer.key)
        self._is_finished = True


class _LazyLinear:
    def __init__(self, ops: Backend, load: Callable[[], LinearWeights], key: str) -> None:
        self._ops = ops
        self.load, self.key = load, key
        self.built: Linear | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.built is None:
            # The sample also depends on the config, the tokenizer and the cache's type, so its checksum is
            # part of the key.
            key = f"{self.key}\n{zlib.crc32(x.numpy().sum(0).tobytes())}" if self.key else ""
            self.built = self._ops.linear(lambda: _with_input_sizes(self.load(), x), key)
        return self.built(x, residual)


def _with_input_sizes(weights: LinearWeights, x: Tensor) -> LinearWeights:
    """Add the typical size of each input channel in `x`, relative to the median channel.

    The sums are NumPy's, because PyTorch's depend on the thread count.
    """
    rows = x.numpy().astype(np.float64)
    if weights.norm and weights.norm.centred:
        rows -= rows.mean(1, keepdims=True)
    squares = np.square(rows)
    # Without a norm, large rows must count for more: a decoder's first position is far larger than the
    # rest, and every later one attends to it.
    if weights.norm:
        squares /= squares.mean(1, keepdims=True) + weights.norm.epsilon
    power = squares.mean(0)
    # A channel that was quiet in the sample may be loud in other input, so the median is added to all.
    floor = np.median(power)
    if not (np.isfinite(power).all() and floor > 0):
        return weights
    return replace(weights, input_sizes=np.sqrt(power / floor + 1).astype(np.float32))
