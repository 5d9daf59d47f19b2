"""Constant padding: the padding's keys and values, taken from one reference window for every clip.

The padding hardly depends on the audio before it. So through the first layers, a folded clip computes only
its own rows, and attends to the reference's padding. After those, its stand-ins go on from the reference's
state.

In the later layers, attention rests on a few dozen rows of the padding. An even sample would miss some, and
count others many times. So each row is picked with a chance that follows the attention that it gets, and then
stands for the inverse of that chance. Against an even sample, this lowers the divergence by a third.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.layers import WhisperLayer
from stapes.models.whisper.folding import MIN_OWN_ROWS, RowPlan, spread_offsets
from stapes.ops.backend import Backend, SharedKeys
from stapes.ops.devices import CPU, indices, upload

# Raise this after any change to how the constants are made. Cached ones are then made again.
CONSTANTS_VERSION = 2
# The reference's speech ends well before MIN_OWN_ROWS, so that no constant has heard it from near by.
REFERENCE_ROWS = 75
_KEYS_PER_LAYER = 120  # Twice as many gain nothing.
# A row's chance is its attention over the mean, plus this. Other speech may attend to other rows.
_EVEN_CHANCE = 0.3
# The stand-ins that go on are picked by the attention in this last share of the layers, or in all that
# remain.
_LAST_LAYERS = 1 / 4


def measure_constants(
    x: Tensor, layers: Sequence[WhisperLayer], depth: int, ops: Backend, head_size: int
) -> dict[str, Tensor]:
    """Encode the reference's whole window `x`, and keep what `ConstantPadding` needs for `depth` layers."""
    constants: dict[str, Tensor] = {}
    offsets, late_attention = torch.tensor([0, len(x)]), torch.zeros(len(x), dtype=torch.float64)
    for index, layer in enumerate(layers):
        if index == depth:
            constants["state"] = x
        q, k, v = layer.qkv(x).chunk(3, 1)
        attention = _squared_attention(q[:REFERENCE_ROWS], k, head_size)
        if index >= min(depth, int(len(layers) * (1 - _LAST_LAYERS))):
            late_attention += attention
        if index < depth:
            rows, bias = pick_rows(_importance(attention).numpy(), MIN_OWN_ROWS, _KEYS_PER_LAYER)
            picked = indices(rows, x.device)
            constants |= {
                f"{index}.rows": torch.from_numpy(rows),
                f"{index}.bias": upload(torch.from_numpy(bias), x.device),
                f"{index}.k": k.index_select(0, picked),
                f"{index}.v": v.index_select(0, picked),
            }
        x = layer.finish(x, ops.attention(q, k, v, offsets, None, head_size))
    # The state is whole on every rank, so all must pick the same rows of it.
    total = torch.stack(ops.group.all_gather_objects(late_attention)).sum(0)
    return {"state": x, "importance": _importance(total)} | constants


def _squared_attention(q: Tensor, k: Tensor, head_size: int) -> Tensor:
    """For each key, the sum over the heads of the square of its mean weight."""
    q, k = (x.to(CPU).double().unflatten(1, (-1, head_size)).transpose(0, 1) for x in (q, k))
    return (q @ k.mT).mul_(head_size**-0.5).softmax(2).mean(1).square().sum(0)


def _importance(squared_attention: Tensor) -> Tensor:
    """It is computed in float64, so that the order in which threads sum is lost in the rounding."""
    attention = squared_attention.sqrt()
    return ((attention / attention[MIN_OWN_ROWS:].mean()).nan_to_num(0, 0) + _EVEN_CHANCE).float()


def pick_rows(
    importance: NDArray[np.float32], start: int, count: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Pick `count` rows from `start` on, in order, and give the logarithm of how many each stands for."""
    weights = importance[start:].astype(np.float64)
    if len(weights) <= count:
        return np.arange(start, len(importance)), np.zeros(len(weights), np.float32)
    # Rows whose chance would pass 1 are taken for certain, and the others share the remaining picks.
    order = np.argsort(-weights, kind="stable")
    remaining = weights[order][::-1].cumsum()[::-1]
    scales = (count - np.arange(count)) / remaining[:count]
    num_certain = int(np.argmax(weights[order[:count]] * scales < 1))
    chances = weights * scales[num_certain]
    chances[order[:num_certain]] = 0
    draws = np.arange(count - num_certain) + spread_offsets(count - num_certain)
    rows = np.sort(np.r_[order[:num_certain], np.searchsorted(chances.cumsum(), draws)])
    chances[order[:num_certain]] = 1
    return rows + start, -np.log(chances[rows]).astype(np.float32)


class ConstantPadding:
    """Runs the first `depth` layers of the encoder on the clips' own rows."""

    def __init__(self, constants: dict[str, Tensor], depth: int) -> None:
        self.depth = depth
        self._constants = constants
        # A window has only so many places at which its padding can start, which bounds this cache.
        self._stand_ins = cache(partial(pick_rows, constants["importance"].numpy()))

    def keys(self, layer: int, plans: Sequence[RowPlan]) -> SharedKeys:
        """One layer's constants. A clip attends to those that lie in its padding."""
        rows, k, v, bias = (self._constants[f"{layer}.{name}"] for name in ("rows", "k", "v", "bias"))
        firsts = np.searchsorted(rows.numpy(), [plan.padding_start for plan in plans])
        return SharedKeys(k, v, bias, torch.from_numpy(firsts))

    def add_stand_ins(self, x: Tensor, plans: Sequence[RowPlan]) -> tuple[Tensor, NDArray[np.float32]]:
        """Put each clip's stand-ins after its own rows in `x`, and give the key bias of all."""
        picks = [self._stand_ins(plan.padding_start, len(plan.rows) - plan.num_own) for plan in plans]
        wanted = indices(np.concatenate([rows for rows, _ in picks]), x.device)
        stand_ins = self._constants["state"].index_select(0, wanted).split([len(rows) for rows, _ in picks])
        own = x.split([plan.num_own for plan in plans])
        biases = [
            np.r_[plan.key_bias()[: plan.num_own], bias] for plan, (_, bias) in zip(plans, picks, strict=True)
        ]
        in_order = [rows for pair in zip(own, stand_ins, strict=True) for rows in pair]
        return torch.cat(in_order), np.concatenate(biases)
