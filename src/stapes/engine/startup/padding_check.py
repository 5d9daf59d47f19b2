"""The second part of the self-check: through how many layers a checkpoint's padding may be constant.

It compares the model with itself, unfolded, and so needs no exact model. Folded pauses are tried together
with constant padding, and are used only if that is.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from stapes.engine.probe import degraded_clips, probe_clips
from stapes.engine.startup import self_check
from stapes.engine.startup.precision import ChosenModel
from stapes.engine.startup.self_check import TeacherForcer, mean_divergence
from stapes.models.interfaces import DecoderFamily
from stapes.models.model import Model, Padded
from stapes.models.prompt import Audio
from stapes.ops.backend import Backend

log = logging.getLogger(__name__)

# Of the stored result. Raise it when constant padding, folded pauses or this check change.
FORMAT_VERSION = 3
# The largest mean KL divergence from the unfolded model, in nats per token. docs/accuracy.md has the
# measurements behind it.
TOLERANCE = 0.005
_SHARES_OF_LAYERS = (1, 3 / 4, 1 / 2, 1 / 4)


@dataclass(frozen=True)
class PaddingVerdict:
    constant_layers: int


def fix_padding(family: DecoderFamily, chosen: ChosenModel[Model]) -> int:
    """Give a folding model the constant padding that its checkpoint allows, and return its layers."""
    model = chosen.model
    if not (chosen.fold and chosen.fingerprint and isinstance(model, Padded)):
        return 0
    verdict = self_check.shipped(self_check.verdict_key(chosen.fingerprint), family, PaddingVerdict)
    if verdict is None and chosen.is_checked:
        verdict = _local_verdict(family, chosen)
    layers = verdict.constant_layers if verdict else 0
    _use_layers(model, family, layers)
    return layers


def _local_verdict(family: DecoderFamily, chosen: ChosenModel[Model]) -> PaddingVerdict:
    """The cached verdict, or else a new one. All ranks get the first one's."""
    ops = chosen.ops
    cache = self_check.VerdictCache(f"padding{FORMAT_VERSION}-{chosen.fingerprint}", family, PaddingVerdict)
    setup = f"{ops.isa or ops.device.type}, {ops.precision}, {ops.group.size} ranks"
    verdict, *_ = ops.group.all_gather_objects(cache.load(setup))
    if verdict is None:
        log.info("Checking how much of this checkpoint's padding is constant. This happens once")
        verdict = measure(family, chosen.model, ops, chosen.cache_dtype)
        cache.save(setup, verdict)
    return verdict


@torch.inference_mode()
def measure(family: DecoderFamily, model: Model, ops: Backend, cache_dtype: torch.dtype) -> PaddingVerdict:
    """Find the most layers that stay within the tolerance."""
    assert isinstance(model, Padded)
    forcer = TeacherForcer(family, ops.device)

    def logits(*, fold: bool) -> list[Tensor]:
        return [forcer.logits(model, clip, fold=fold, dtype=cache_dtype) for clip in degraded_clips()]

    unfolded = logits(fold=False)
    for layers in sorted(
        {int(share * model.max_constant_layers) for share in _SHARES_OF_LAYERS}, reverse=True
    ):
        _use_layers(model, family, layers)
        divergence = mean_divergence(list(zip(unfolded, logits(fold=True), strict=True)))
        log.debug("With %d constant layers, the divergence is %.4f", layers, divergence)
        if ops.group.all_gather_objects(divergence)[0] <= TOLERANCE:
            return PaddingVerdict(layers)
    return PaddingVerdict(0)


@torch.inference_mode()
def _use_layers(model: Padded, family: DecoderFamily, layers: int) -> None:
    speech = min(probe_clips(), key=lambda clip: len(clip.text))
    model.use_constant_padding(Audio(speech.pcm(family.spec.window_samples)), layers)
