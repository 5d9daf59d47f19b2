import numpy as np
import pytest
import torch

from stapes.engine.messages import Failure, SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.steppers.speaker import CLIPS_PER_STEP, SpeakerStepper
from stapes.models.prompt import Audio
from stapes.models.speaker.campplus import CamPlusPlus
from stapes.models.speaker.sources import CAMPPLUS_FILES
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.spoken import CAMPPLUS, RIVER, needs_campplus

pytestmark = needs_campplus

WEIGHTS = CAMPPLUS / CAMPPLUS_FILES[0]
SPEECH = RIVER.pcm(480000)
CLIPS = [
    Audio(SPEECH[4000 * i :][: 4 * (14000 - 700 * i)]) for i in range(2 * CLIPS_PER_STEP["campplus"] + 1)
]


def voices(clips, id, path=WEIGHTS):
    return SpeakerRequest(clips, "campplus", str(path), id)


def test_it_takes_a_few_clips_at_a_time_and_answers_once():
    state = SharedState()
    stepper = SpeakerStepper(state)
    stepper.add(voices(CLIPS, 7))
    reports = []
    while stepper.busy:
        reports += stepper.step()
        assert state.running == (7,)
    [rows] = reports
    assert (rows.id, state.heartbeat) == (7, 3)
    together = CamPlusPlus(torch.load(WEIGHTS), make_backend(Precision()))([clip.samples for clip in CLIPS])
    assert np.frombuffer(rows.data, np.float32) == pytest.approx(together.numpy().ravel(), abs=1e-5)


def test_a_request_can_be_aborted_half_way():
    stepper = SpeakerStepper(SharedState())
    stepper.add(voices(CLIPS, 1))
    stepper.add(voices(CLIPS[:1], 2))
    assert stepper.step() == []
    stepper.abort(1)
    assert ([rows.id for rows in stepper.step()], stepper.busy) == ([2], False)


def test_a_bad_request_fails_alone():
    stepper = SpeakerStepper(SharedState())
    for request in voices([], 0), voices([Audio(b"")], 1), voices(CLIPS, 2, __file__):
        stepper.add(request)
    stepper.add(voices([Audio(bytes(8))] * 3, 3))
    *failures, rows = (report for _ in range(4) for report in stepper.step())
    assert [type(failure) for failure in failures] == [Failure] * 3
    assert "download it again" in str(failures[2])
    assert np.isfinite(np.frombuffer(rows.data, np.float32).reshape(3, 192)).all()
