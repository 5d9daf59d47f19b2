"""Every private name of PyTorch that Stapes uses.

None of these has a public equivalent. tests/ops/test_torch_compat.py fails when a release changes one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two int8 matrices into int32 sums. On a CPU this is oneDNN's product."""
    return torch._int_mm(a, b)


def extension_path() -> str:
    """The file of PyTorch's compiled extension, through which its OpenMP runtime can be found."""
    return str(torch._C.__file__)


def is_profiling() -> bool:
    """Whether PyTorch's profiler is recording now."""
    return torch.autograd.profiler._is_profiler_enabled


def run_named(name: str, work: Callable[[], None], tensors: list[Tensor], values: dict[str, int]) -> None:
    """Run `work` as one event of the current profile, with the shapes of `tensors` and the `values`.

    The public `record_function` takes neither tensors nor named values.
    """
    # A `with` would put its own exit among the traced Python calls, across the scope's end, which Perfetto
    # reports as an error.
    scope = torch._C._profiler._RecordFunctionFast(name, tensors, values)
    methodcaller("__enter__")(scope)
    try:
        work()
    finally:
        methodcaller("__exit__", None, None, None)(scope)


def inductor_options() -> list[str]:
    """The names that `torch.compile` takes as `options`."""
    return torch._inductor.list_options()


@contextmanager
def compiling_dynamic_shapes(max_variants: int) -> Iterator[None]:
    """Within, a function may be compiled `max_variants` times, and every size is a symbol of its own.

    By default, sizes that happen to be equal share a symbol, and the first call in which they differ
    compiles again.
    """
    from torch.fx.experimental import _config as shapes

    with torch._dynamo.config.patch(recompile_limit=max_variants), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def without_compiling(function: Function) -> Function:
    """Wrap `function` so that it uses the variants compiled so far, and runs eagerly where none fits."""
    return cast(Function, torch._dynamo.run(function))
