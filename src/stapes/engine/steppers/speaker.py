"""Speaker embeddings, computed between the served model's steps."""

from dataclasses import dataclass, field
from functools import cached_property

from stapes.engine.messages import Report, Rows, SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import failure_from
from stapes.models.speaker.encoder import SpeakerEncoder

# Few, so that the served model's tokens keep flowing. The number is fixed because an embedding's last bits
# depend on its batch, and must not depend on other requests.
CLIPS_PER_STEP = 8


@dataclass
class _Job:
    request: SpeakerRequest
    embeddings: list[bytes] = field(default_factory=list)  # of the clips so far


class SpeakerStepper:
    """Serves its requests in order, a few clips in each step."""

    request_type = SpeakerRequest

    def __init__(self, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self._jobs: dict[int, _Job] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, request: SpeakerRequest) -> None:
        self._jobs[request.id] = _Job(request)

    def abort(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)

    def step(self) -> list[Report]:
        request_id, job = next(iter(self._jobs.items()))
        self._shared_state.set_running([request_id])
        clips = job.request.clips[len(job.embeddings) :][:CLIPS_PER_STEP]
        try:
            rows = self._encoder([clip.samples for clip in clips])
        except Exception as error:
            self.abort(request_id)
            return [failure_from(request_id, error)]
        job.embeddings += [row.tobytes() for row in rows]
        if len(job.embeddings) < len(job.request.clips):
            return []
        self.abort(request_id)
        return [Rows(request_id, b"".join(job.embeddings), rows.shape[1])]

    @cached_property
    def _encoder(self) -> SpeakerEncoder:
        """Loaded on first use, since its weights are optional."""
        return SpeakerEncoder()
