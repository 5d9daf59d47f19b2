from importlib.util import find_spec

import pytest

from stapes.engine.messages import SpeakerRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.steppers.speaker import CLIPS_PER_SHARED_STEP, SpeakerStepper
from stapes.models.prompt import Audio
from tests.spoken import RIVER

pytestmark = pytest.mark.skipif(not find_spec("resemblyzer"), reason="needs the voice model")

SPEECH = RIVER.pcm(480000)
# Of different lengths, so that a clip's padding depends on its batch.
CLIPS = [Audio(SPEECH[4000 * i :][: 4 * (24000 - 700 * i)]) for i in range(3 * CLIPS_PER_SHARED_STEP + 1)]


def run(others_busy):
    """The answer, and how many steps it took."""
    state = SharedState()
    stepper = SpeakerStepper(state, others_busy)
    stepper.add(SpeakerRequest(CLIPS, 7))
    reports = []
    while stepper.busy:
        reports += stepper.step()
        assert state.running == (7,)
    return reports, state.heartbeat


def test_it_takes_a_few_clips_at_a_time_only_while_others_wait_and_gives_the_same_bits():
    [rows], steps = run(lambda: False)
    assert (rows.id, len(rows.data), steps) == (7, 4 * rows.width * len(CLIPS), 1)
    assert run(lambda: True) == ([rows], 4)
    assert run(iter([True, False]).__next__) == ([rows], 2)


def test_a_request_can_be_aborted_half_way():
    stepper = SpeakerStepper(SharedState(), lambda: True)
    stepper.add(SpeakerRequest(CLIPS, 1))
    stepper.add(SpeakerRequest(CLIPS[:1], 2))
    assert stepper.step() == []
    stepper.abort(1)
    assert ([rows.id for rows in stepper.step()], stepper.busy) == ([2], False)
