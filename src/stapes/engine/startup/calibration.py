"""Building a language model in int8, with its channels balanced by their activations on a sample."""

from dataclasses import replace
from typing import cast

import torch

from stapes.engine.probe import probe_clips
from stapes.engine.startup.self_check import TeacherForcer
from stapes.models.checkpoint import Checkpoint
from stapes.models.interfaces import DecoderFamily
from stapes.models.model import Model
from stapes.ops.backend import Backend
from stapes.ops.calibrating import CalibratingBackend

# It shares no sentence with the self-check, which would otherwise flatter it.
_TEXT = (
    "Good evening, everyone. Last year our sales rose by 12 percent, to about $4.7 million, although the "
    "factory stood still for most of March. Why was that? Dr. Okafor thinks the answer is simple: nobody "
    'had asked the customers what they needed.\n"You should have told me," he said quietly, and I agreed. '
    "今天天气很好，我们下午三点在学校门口见面吧。 Das Buch liegt auf dem Tisch."  # noqa: RUF001
)


@torch.inference_mode()
def build_model(family: DecoderFamily, checkpoint: Checkpoint, ops: Backend) -> Model:
    """Build the model, and calibrate it if it is a language model in int8.

    Whisper's outliers are mild enough to be balanced from its weights alone.
    """
    if not ops.precision.int8 or family.spec.cross_attention:
        return family.build(checkpoint, ops)
    calibrating = CalibratingBackend(ops)
    model = family.build(checkpoint, cast(Backend, calibrating))
    sample = replace(max(probe_clips(), key=lambda clip: len(clip.text)), text=_TEXT)
    TeacherForcer(family).logits(model, sample, fold=False, dtype=ops.precision.dtype)
    calibrating.finish()
    return model
