"""Wrappers that show each native kernel in PyTorch's profiles, with its name, shapes and operation count."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from stapes.ops.torch_compat import is_profiling, run_named

PREFIX = "stapes::"


def _attention_operations(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, bias: Tensor | None, shared: Any, *_: object
) -> float:
    queries = np.diff(offsets.tolist())
    keys = queries + (len(shared[0]) - shared[3].numpy() if shared else 0)
    return float(4 * q.shape[1] * (queries @ keys))


# From a kernel's arguments to its arithmetic operations. A multiply and an add are two, as in PyTorch's
# counts; steps without products count as one for each value written.
OPERATIONS: dict[str, Callable[..., float]] = {
    "int8_linear": lambda x, *rest: 2 * x.shape[1] * rest[-1].numel(),
    "float_linear": lambda x, *rest: 2 * x.shape[1] * rest[-1].numel(),
    "attention": _attention_operations,
    "paged_attention": lambda q, cache, pages, starts, lengths, *_: 4 * q.shape[1] * sum(lengths.tolist()),
    "depthwise": lambda x, taps, out: 2 * len(taps) * out.numel(),
    "relative_attention": lambda q, k, v, positions, bias, offsets, *_: (
        6 * q.shape[1] * np.square(np.diff(offsets.tolist())).sum()
    ),
    "gated_depthwise": lambda x, taps, *rest: 2 * len(taps) * rest[-1].numel(),
    "halve": lambda *arguments: 2 * 9 * arguments[-1].numel(),
    "halve_twice": lambda *arguments: 2 * 9 * (4 + 1) * arguments[-1].numel(),
    "convolution": lambda x, sources, *rest: 2 * x.shape[1] * sources.shape[1] * rest[-1].numel(),
    "bidirectional_lstm": lambda gates, *_: gates.numel() * gates.shape[1] / 4,
    "write_cache": lambda k, *_: 2 * k.numel(),
    **dict.fromkeys(["quantize_rows", "dequantize", "rotate_heads", "lstm_cell"], lambda x, *_: x.numel()),
    "gated_silu": lambda x, out: out.numel(),
}


class TracedKernels:
    """Stands in for `Kernels`. It costs a Python call each, so it is used only if a profiler is set up."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        for name, count in OPERATIONS.items():
            setattr(self, name, _traced(PREFIX + name, getattr(kernels, name), count))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def _traced(name: str, kernel: Callable[..., None], count: Callable[..., float]) -> Callable[..., None]:
    def traced(*arguments: Any) -> None:
        if not is_profiling():
            return kernel(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        run_named(name, partial(kernel, *arguments), tensors, {"flops": int(count(*arguments))})

    return traced
