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
from stapes.utils.priority import Turns

_Model = Callable[[list[NDArray[np.float32]]], torch.Tensor]

# On a CPU they are few, so that the served model's tokens keep flowing. The numbers are fixed because a row's
# last bits depend on its batch, and must not depend on other requests.
CLIPS_PER_STEP = {"segmentation": 4, "campplus": 8, "resemblyzer": 8}
_PAUSE_FOR_URGENT = 7  # times the length of its own step, while the served model has more urgent work


@dataclass
class _Job:
    request: SpeakerRequest
    rows: list[bytes] = field(default_factory=list)  # of the clips so far


class SpeakerStepper:
    """Serves its requests by priority, a few clips in each step.

    One of its steps takes as long as many tokens, so it shares time with the served model, and not steps.
    `rival` gives the best priority that this model has to serve.
    """

    request_type = SpeakerRequest

    def __init__(
        self,
        shared_state: SharedState,
        device: torch.device = CPU,
        *,
        int8: bool = False,
        rival: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._shared_state, self._device, self._int8 = shared_state, device, int8
        self._rival, self._turns = rival, Turns()
        self._jobs: dict[int, _Job] = {}
        self._models: dict[str, _Model] = {}  # by path; each is loaded on first use
        self._last_end = self._last_seconds = 0.0  # of the latest step

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, request: SpeakerRequest) -> None:
        self._jobs[request.id] = _Job(request)

    def abort(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)

    def step(self) -> list[Report]:
        started = time.monotonic()
        priorities = [job.request.priority for job in self._jobs.values()]
        rival = self._rival()
        if rival is not None and rival <= min(priorities):
            pause = self._last_seconds * (_PAUSE_FOR_URGENT if rival < min(priorities) else 1)
            if started < self._last_end + pause:
                return []
        request_id, job = list(self._jobs.items())[priorities.index(self._turns.take(priorities))]
        self._shared_state.set_running([request_id])
        try:
            rows = self._run(job.request, len(job.rows))
        except Exception as error:
            self.abort(request_id)
            return [failure_from(request_id, error)]
        self._last_end = time.monotonic()
        self._last_seconds = self._last_end - started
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
