from importlib.util import find_spec

import numpy as np
import pytest
from stapes.models.speaker.encoder import SpeakerEncoder

from stapes.engine.messages import SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.steppers.speaker import CLIPS_PER_STEP, SpeakerStepper
from stapes.models.prompt import Audio
from tests.spoken import RIVER

pytestmark = pytest.mark.skipif(not find_spec("resemblyzer"), reason="needs the voice model")

SPEECH = RIVER.pcm(480000)
# Of different lengths, so that a clip's padding depends on its batch.
CLIPS = [Audio(SPEECH[4000 * i :][: 4 * (24000 - 700 * i)]) for i in range(3 * CLIPS_PER_STEP + 1)]


def test_it_takes_a_few_clips_at_a_time_and_answers_once():
    state = SharedState()
    stepper = SpeakerStepper(state)
    stepper.add(SpeakerRequest(CLIPS, 7))
    reports = []
    while stepper.busy:
        reports += stepper.step()
        assert state.running == (7,)
    [rows] = reports
    assert (rows.id, state.heartbeat) == (7, 4)
    together = SpeakerEncoder()([clip.samples for clip in CLIPS])
    assert np.frombuffer(rows.data, np.float32) == pytest.approx(together.ravel(), abs=1e-5)


def test_a_request_can_be_aborted_half_way():
    stepper = SpeakerStepper(SharedState())
    stepper.add(SpeakerRequest(CLIPS, 1))
    stepper.add(SpeakerRequest(CLIPS[:1], 2))
    assert stepper.step() == []
    stepper.abort(1)
    assert ([rows.id for rows in stepper.step()], stepper.busy) == ([2], False)
