"""The published tensor names, gathered into fused layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.ops.backend import Backend, LayerNorm, Linear, LinearWeights


class LayerReader:
    """Builds layers from the tensors under `model.`."""

    def __init__(self, checkpoint: Checkpoint, ops: Backend, width: int) -> None:
        self._checkpoint = checkpoint
        self._ops = ops
        self._width = width

    def _get(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.get(f"model.{name}", *shape)

    def _norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            self._get(f"{name}.weight", self._width), self._get(f"{name}.bias", self._width), 1e-5
        )

    def linear(
        self,
        *names: str,
        outputs: int | None = None,
        inputs: int | None = None,
        norm: str | None = None,
        gelu: bool = False,
        many_rows: bool = False,
    ) -> Linear:
        """The named projections side by side. Sizes default to the model's width."""
        rows, columns = outputs or self._width, inputs or self._width

        def load() -> LinearWeights:
            weights = [self._get(f"{name}.weight", rows, columns) for name in names]
            biases = [
                torch.zeros(rows) if name.endswith("k_proj") else self._get(f"{name}.bias", rows).float()
                for name in names
            ]
            weight = torch.cat(weights) if len(weights) > 1 else weights[0]
            before = None if norm is None else self._norm(norm)
            return LinearWeights(weight, torch.cat(biases), before, gelu, many_rows=many_rows)

        return self._ops.linear(load)

    def convolution(self, name: str, inputs: int, *, keep_float32: bool = False) -> Linear:
        """A convolution of width three and its GELU, as a layer over three frames laid side by side."""

        def load() -> LinearWeights:
            weight = self._get(f"{name}.weight", self._width, inputs, 3).transpose(1, 2).flatten(1)
            bias = self._get(f"{name}.bias", self._width)
            return LinearWeights(weight, bias, gelu=True, keep_float32=keep_float32, many_rows=True)

        return self._ops.linear(load)

    def embedding(self, name: str, rows: int) -> Callable[[Tensor], Tensor]:
        return self._ops.embedding(lambda: self._get(f"{name}.weight", rows, self._width))

    def output(self, vocab_size: int, tied: bool) -> Linear:
        name = "model.decoder.embed_tokens.weight" if tied else "proj_out.weight"
        return self._ops.linear(
            lambda: LinearWeights(
                self._checkpoint.get(name, vocab_size, self._width), norm=self._norm("decoder.layer_norm")
            )
        )
