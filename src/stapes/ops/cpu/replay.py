"""Decoding steps that are recorded once and replayed, as CUDA graphs are on a GPU.

A step of whisper-small calls a hundred kernels. With one row, the Python between them takes a tenth of its
time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakMethod

from torch import Tensor

from stapes._native import Recording
from stapes.ops.backend import Result
from stapes.ops.cache import PagedCache, PagedKeys


class Replayer:
    """Keeps the last step. It serves a sequence until that needs another page."""

    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()
        self._recording = Recording()
        self._inputs: list[Tensor] = []
        self._result: Any = None

    def __call__(
        self,
        layers: Callable[..., Result],
        x: Tensor,
        cache: PagedCache,
        inputs: Sequence[Tensor | PagedKeys],
    ) -> Result:
        tensors = _tensors_of([x, *inputs])
        # The recording keeps the cache's memory, so no other cache can have its address.
        key = (WeakMethod(layers), cache.layers[0].data_ptr(), *(tensor.shape for tensor in tensors))
        if key == self._key:
            for kept, tensor in zip(self._inputs, tensors, strict=True):
                kept.copy_(tensor)
        else:
            own_x, own = x.clone(), [*map(_clone, inputs)]
            recording = Recording()
            self._result = recording.record(lambda: layers(own_x, cache, *own))
            self._key, self._recording, self._inputs = key, recording, _tensors_of([own_x, *own])
        self._recording.replay()
        result: Result = self._result
        return result


def _tensors_of(inputs: Sequence[Tensor | PagedKeys]) -> list[Tensor]:
    tensors = []
    for each in inputs:
        tensors += [each] if isinstance(each, Tensor) else [each.pages, each.page_starts, each.lengths]
    return tensors


def _clone(each: Tensor | PagedKeys) -> Tensor | PagedKeys:
    if isinstance(each, Tensor):
        return each.clone()
    return replace(
        each, pages=each.pages.clone(), page_starts=each.page_starts.clone(), lengths=each.lengths.clone()
    )
