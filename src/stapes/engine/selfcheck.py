"""Measuring how far int8 and folding move a checkpoint from its exact self."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stapes.engine.forcing import Forcer
from stapes.engine.probe import probe_clips
from stapes.models.checkpoint import Checkpoint
from stapes.models.family import Family
from stapes.models.model import Model
from stapes.ops.backend import Precision
from stapes.ops.devices import CPU
from stapes.ops.group import ALONE, Group
from stapes.ops.reference import TransientBackend

# The largest mean KL divergence, in nats per token, that counts as the same model. docs/accuracy.md has
# the measurements behind it.
TOLERANCE = 0.02
_FAILED = 1e9


@dataclass(frozen=True)
class Divergences:
    """Mean KL divergence from the exact model's next-token distribution."""

    int8_folded: float
    int8: float
    folded: float

    def of(self, *, int8: bool, fold: bool) -> float:
        return (self.int8_folded if fold else self.int8) if int8 else (self.folded if fold else 0.0)


@torch.inference_mode()
def measure(
    family: Family,
    checkpoint: Checkpoint,
    quantised: Model | None,
    device: torch.device = CPU,
    group: Group = ALONE,
) -> Divergences:
    """The exact model is read one layer at a time, so the check needs little more memory than serving.

    Every clip is used, however long that takes, so that a busy machine finds what an idle one does.
    """
    forcer = Forcer(family, device)
    exact = family.build(checkpoint, TransientBackend(Precision(), device, group))
    variants: list[tuple[Model, bool]] = []  # in the order of the fields of `Divergences`
    if quantised is not None:
        variants += [(quantised, True), (quantised, False)] if family.folds else [(quantised, False)]
    if family.folds:
        variants.append((exact, True))
    divergences: list[list[Tensor]] = [[] for _ in variants]
    # Each clip counts alike, not each token: the shorter a clip, the more bad folding shows.
    for clip in probe_clips():
        wanted = forcer.logits(exact, clip, fold=False, dtype=torch.float32).log_softmax(1)
        for (model, fold), results in zip(variants, divergences, strict=True):
            dtype = torch.float32 if model is exact else torch.float16
            found = forcer.logits(model, clip, fold=fold, dtype=dtype).log_softmax(1)
            results.append((wanted.exp() * (wanted - found)).sum(1).mean())
    means = [float(torch.stack(results).mean().nan_to_num(nan=_FAILED)) for results in divergences]
    if quantised is None:
        return Divergences(_FAILED, _FAILED, *means)
    return Divergences(*means) if family.folds else Divergences(means[0], means[0], 0.0)
