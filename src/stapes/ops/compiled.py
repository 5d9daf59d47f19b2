"""Unquantised layers under torch.compile."""

from typing import Any

import torch
from torch import Tensor

from stapes.errors import StartupError, suggestion
from stapes.ops.reference import float_layer
from stapes.ops.torch_compat import compiling_dynamic_shapes, inductor_options, without_compiling

# A variant is compiled for each mix of norm, bias, GELU and residual. Sizes are symbolic, so all layers of
# one kind share a variant.
_MAX_VARIANTS = 32


class CompiledLayer:
    """Stands in for `float_layer`. It compiles only until `freeze`, so that no request waits for that."""

    def __init__(self, options: dict[str, Any]) -> None:
        known = inductor_options()
        if unknown := options.keys() - known:
            name = min(unknown)
            raise StartupError(f"Inductor has no option {name!r}{suggestion(name, known)}")
        try:
            self._compiled = torch.compile(float_layer, dynamic=True, fullgraph=True, options=options)
        except RuntimeError as error:
            raise StartupError(f"inductor_compile_config cannot be used: {error}") from None
        self._run = self._compiling

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        # A single row would need variants of its own.
        run = self._run if len(x) > 1 else float_layer
        return run(x.detach(), *rest)

    def _compiling(self, *arguments: Any) -> Tensor:
        with compiling_dynamic_shapes(_MAX_VARIANTS):
            return self._compiled(*arguments)

    def freeze(self) -> None:
        """Stop compiling. A call that fits no compiled variant runs eagerly from now on."""
        self._run = without_compiling(float_layer)
