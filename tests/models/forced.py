"""Running a model on given tokens, outside the engine."""

import torch

from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import Limits, Scheduler
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.messages import GenerateRequest
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio, Tokens
from stapes.models.registry import open_family
from stapes.ops.cache import PagedCache


@torch.inference_mode()
def forced_logits(name, ops, clips, tokens, *, fold=False):
    """[clips, tokens, vocabulary], with all clips in one batch."""
    files = ModelFiles(str(name))
    family = open_family(files)
    model = family.build(StoredCheckpoint(files), ops)
    scheduler = Scheduler(Limits(30 * len(clips), len(clips), 10**4, 10**6))
    for samples in clips:
        scheduler.add(
            Sequence(GenerateRequest([Audio(samples.tobytes(), fold), Tokens(tuple(tokens))], 1), family.spec)
        )
    runner = ModelRunner(model, PagedCache(model.cache_shape, 30 * len(clips), ops.precision.dtype))
    return runner.logits(scheduler.schedule(), [range(len(tokens))] * len(clips)).view(
        len(clips), len(tokens), -1
    )
