"""Running a model over text that is already known, outside the scheduler."""

import torch
from torch import Tensor

from stapes.engine.messages import Request
from stapes.engine.probe import ProbeClip
from stapes.engine.runner import Runner
from stapes.engine.scheduler import Work
from stapes.engine.sequence import Sequence
from stapes.models.family import Family, Hints
from stapes.models.model import Model
from stapes.models.prompt import Audio, Tokens
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU
from stapes.ops.pages import pages_for


class Forcer:
    def __init__(self, family: Family, device: torch.device = CPU) -> None:
        self._device = device
        self._family = family
        self._speech = family.prompts()

    @torch.inference_mode()
    def logits(self, model: Model, clip: ProbeClip, *, fold: bool, dtype: torch.dtype) -> Tensor:
        """Before each token of the clip's text, and after the last. `dtype` is the cache's."""
        sequence = Sequence(request := self._request(clip, fold), self._family.spec)
        length = len(sequence.tokens)
        cross, own = pages_for(sequence.cross_rows), pages_for(length)
        sequence.cross_pages, sequence.pages = list(range(cross)), list(range(cross, cross + own))
        runner = Runner(model, PagedCache(model.cache_shape, cross + own, dtype, self._device))
        return runner.logits([Work(sequence, 0, length)], [range(length - len(request.forced) - 1, length)])

    def _request(self, clip: ProbeClip, fold: bool) -> Request:
        """A text model is given the first token of the clip's text, in place of its audio."""
        spec = self._family.spec
        if self._speech:
            audio = Audio(clip.pcm(spec.window_samples), fold)
            prompt = self._speech.build(audio, "transcribe", ["en"], Hints())
            answer = self._speech.encode_answer(clip.text)
        else:
            first, *answer = self._family.text_prompts().tokenizer.encode(clip.text)
            prompt = [Tokens((first,))]
        return Request(prompt, max_tokens=1, forced=tuple(answer[: spec.max_positions // 2]))
