"""Measuring how far int8 and folding move a checkpoint from its exact self."""

import time
from collections.abc import Callable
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
# Another clip is begun only if, at the pace so far, the check would still end within this.
_BUDGET_SECONDS = 45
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
    clock: Callable[[], float] = time.monotonic,
) -> Divergences:
    """The exact model is read one layer at a time, so the check needs little more memory than serving."""
    forcer = Forcer(family, device)
    exact = family.build(checkpoint, TransientBackend(Precision(), device, group))
    variants = [(quantised, fold) for fold in (True, False)[not family.folds :] if quantised is not None]
    variants += [(exact, True)] * family.folds
    divergences: list[list[Tensor]] = [[] for _ in variants]
    start = clock()
    # Shortest first, and each clip counts alike: the shorter a clip, the sooner bad folding shows.
    for done, clip in enumerate(sorted(probe_clips(), key=lambda clip: len(clip.text)), start=1):
        wanted = forcer.logits(exact, clip, fold=False, dtype=torch.float32).log_softmax(1)
        for (model, fold), results in zip(variants, divergences, strict=True):
            dtype = torch.float32 if model is exact else torch.float16
            found = forcer.logits(model, clip, fold=fold, dtype=dtype).log_softmax(1)
            results.append((wanted.exp() * (wanted - found)).sum(1).mean())
        if any(group.everyones((clock() - start) * (done + 1) / done > _BUDGET_SECONDS)):
            break
    means = [float(torch.stack(results).mean().nan_to_num(nan=_FAILED)) for results in divergences]
    if quantised is None:
        return Divergences(_FAILED, _FAILED, *means)
    return Divergences(*means) if family.folds else Divergences(means[0], means[0], 0.0)
