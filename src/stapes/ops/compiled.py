"""Unquantised layers under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes

from stapes.errors import StartupError
from stapes.ops.reference import float_layer
from stapes.utils.checks import suggestion

# One for each mix of norm, bias, GELU and residual. Sizes are symbols, so all layers of a kind share it.
_MOST_VARIANTS = 32


class CompiledLayer:
    """Stands in for `float_layer`. It compiles only until `freeze`, so that no request waits for that."""

    def __init__(self, options: dict[str, Any]) -> None:
        known = torch._inductor.list_options()
        for name in options.keys() - known:
            raise StartupError(f"Inductor has no option {name!r}{suggestion(name, known)}")
        try:
            self._compiled = torch.compile(float_layer, dynamic=True, fullgraph=True, options=options)
        except RuntimeError as error:
            raise StartupError(f"inductor_compile_config cannot be used: {error}") from None
        self._run = self._compiling

    def __call__(self, x: Tensor, *rest: Any) -> Tensor:
        # A single row would need variants of its own.
        return (self._run if len(x) > 1 else float_layer)(x.detach(), *rest)

    def _compiling(self, *arguments: Any) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._compiled(*arguments)

    def freeze(self) -> None:
        """From now on, what has not been compiled runs as it is."""
        self._run = torch._dynamo.run(float_layer)
