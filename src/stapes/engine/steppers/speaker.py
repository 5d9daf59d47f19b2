"""The two speaker models, which run between the served model's steps."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from stapes.engine.messages import Report, Rows, SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import failure_from
from stapes.errors import InvalidRequestError, StapesError
from stapes.models.speaker.campplus import CamPlusPlus
from stapes.models.speaker.config import MAX_CLIP_SAMPLES, WINDOW_SAMPLES
from stapes.models.speaker.resemblyzer import Resemblyzer
from stapes.models.speaker.segmentation import Segmentation
from stapes.ops.backend import Precision
from stapes.ops.devices import CPU
from stapes.ops.select import make_backend

_Model = Callable[[list[NDArray[np.float32]]], torch.Tensor]

# On a CPU they are few, so that the served model's tokens keep flowing. The numbers are fixed because a row's
# last bits depend on its batch, and must not depend on other requests.
CLIPS_PER_STEP = {"segmentation": 4, "campplus": 8, "resemblyzer": 8}


@dataclass
class _Job:
    request: SpeakerRequest
    rows: list[bytes] = field(default_factory=list)  # of the clips so far


class SpeakerStepper:
    """Serves its requests in order, a few clips in each step.

    One of its steps takes as long as many tokens. So while `model_is_busy`, it takes only half of the time.
    """

    request_type = SpeakerRequest

    def __init__(
        self,
        shared_state: SharedState,
        device: torch.device = CPU,
        *,
        int8: bool = False,
        model_is_busy: Callable[[], bool] = lambda: False,
    ) -> None:
        self._shared_state, self._device, self._int8 = shared_state, device, int8
        self._model_is_busy = model_is_busy
        self._jobs: dict[int, _Job] = {}
        self._models: dict[str, _Model] = {}  # by path; each is loaded on first use
        self._next_turn = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, request: SpeakerRequest) -> None:
        self._jobs[request.id] = _Job(request)

    def abort(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)

    def step(self) -> list[Report]:
        started = time.monotonic()
        if started < self._next_turn and self._model_is_busy():
            return []
        request_id, job = next(iter(self._jobs.items()))
        self._shared_state.set_running([request_id])
        try:
            rows = self._run(job.request, len(job.rows))
        except Exception as error:
            self.abort(request_id)
            return [failure_from(request_id, error)]
        self._next_turn = 2 * time.monotonic() - started
        job.rows += [row.tobytes() for row in rows]
        if len(job.rows) < len(job.request.clips):
            return []
        self.abort(request_id)
        return [Rows(request_id, b"".join(job.rows), rows.shape[1])]

    @torch.inference_mode()
    def _run(self, request: SpeakerRequest, first: int) -> NDArray[np.float32]:
        stop = first + CLIPS_PER_STEP[request.model] if self._device == CPU else None
        clips = [clip.samples for clip in request.clips[first:stop]]
        longest = WINDOW_SAMPLES if request.model == "segmentation" else MAX_CLIP_SAMPLES
        if not all(0 < len(clip) <= longest for clip in clips):
            raise InvalidRequestError(f"a clip must have 1 to {longest} samples")
        if request.path not in self._models:
            self._models[request.path] = self._load(request)
        return self._models[request.path](clips).cpu().numpy()

    def _load(self, request: SpeakerRequest) -> _Model:
        ops = make_backend(Precision(int8=self._int8), self._device)
        try:
            if request.model == "segmentation":
                return Segmentation(Path(request.path), ops)
            weights = torch.load(request.path, map_location="cpu", weights_only=True)
            return CamPlusPlus(weights, ops) if request.model == "campplus" else Resemblyzer(weights)
        except Exception as error:  # The readers raise many kinds for a damaged file, or another model's.
            message = f"{request.path} cannot be read ({type(error).__name__}); download it again"
            raise StapesError(message) from None
