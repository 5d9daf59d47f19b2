"""The native kernels, each shown in PyTorch's profiles by name, with its shapes and its operations."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

PREFIX = "stapes::"

# From a kernel's arguments to its arithmetic operations. A multiply and an add are two, as in PyTorch's
# counts; steps without products count as one for each value written.
OPERATIONS: dict[str, Callable[..., float]] = {
    "int8_linear": lambda x, *rest: 2 * x.shape[1] * rest[-1].numel(),
    "float_linear": lambda x, *rest: 2 * x.shape[1] * rest[-1].numel(),
    "attention": lambda q, k, v, offsets, *_: 4 * q.shape[1] * np.square(np.diff(offsets.tolist())).sum(),
    "paged_attention": lambda q, cache, pages, starts, lengths, *_: 4 * q.shape[1] * sum(lengths.tolist()),
    "depthwise": lambda x, taps, out: 2 * len(taps) * out.numel(),
    "write_cache": lambda k, *_: 2 * k.numel(),
    **dict.fromkeys(["quantize_rows", "dequantize", "rotate_heads"], lambda x, *_: x.numel()),
    "gated_silu": lambda x, out: out.numel(),
}


class TracedKernels:
    """It costs a Python call for each kernel, so it is used only where a profiler has been configured."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        for name, count in OPERATIONS.items():
            setattr(self, name, _traced(PREFIX + name, getattr(kernels, name), count))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def _traced(name: str, kernel: Callable[..., None], count: Callable[..., float]) -> Callable[..., None]:
    def traced(*arguments: Any) -> None:
        if not torch.autograd.profiler._is_profiler_enabled:
            return kernel(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        run_named(name, partial(kernel, *arguments), tensors, {"flops": int(count(*arguments))})

    return traced


def run_named(name: str, work: Callable[[], None], tensors: list[Tensor], values: dict[str, int]) -> None:
    # The public `record_function` takes neither tensors nor named values. A `with` would put its own exit
    # among the traced Python calls, across the scope's end, which Perfetto reports as an error.
    scope = torch._C._profiler._RecordFunctionFast(name, tensors, values)
    methodcaller("__enter__")(scope)
    try:
        work()
    finally:
        methodcaller("__exit__", None, None, None)(scope)
