"""Work that needs PyTorch but none of the pool. One errand runs between two steps."""

from functools import cached_property

from stapes.engine.decoder.stepper import unforeseen
from stapes.engine.messages import Failure, Rows, SpeakerRequest, TensorRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.steppers.tensors import load_rows
from stapes.errors import InvalidRequestError
from stapes.models.speaker.encoder import SpeakerEncoder


class Errands:
    def __init__(self, most_values: int) -> None:
        self._most_values = most_values
        self._waiting: dict[int, SpeakerRequest | TensorRequest] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, errand: SpeakerRequest | TensorRequest) -> None:
        self._waiting[errand.id] = errand

    def cancel(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)

    def step(self, journal: SharedState) -> list[Rows | Failure]:
        if not self._waiting:
            return []
        errand = self._waiting.pop(next(iter(self._waiting)))
        journal.note([errand.id])
        try:
            if isinstance(errand, SpeakerRequest):
                rows = self._voices([clip.samples for clip in errand.clips])
            else:
                rows = load_rows(errand.saved, min(self._most_values, errand.most_bytes / 4))
        except InvalidRequestError as error:
            return [Failure(errand.id, str(error), invalid=True)]
        except Exception as error:
            return [unforeseen(errand.id, error)]
        return [Rows(errand.id, rows.tobytes(), rows.shape[1])]

    @cached_property
    def _voices(self) -> SpeakerEncoder:
        return SpeakerEncoder()
