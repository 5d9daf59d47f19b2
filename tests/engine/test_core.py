"""The engine's loop, over fake steppers."""

from stapes.engine.core import EngineCore, Inbox
from stapes.engine.messages import (
    Abort,
    AudioRequest,
    EngineOutput,
    Failure,
    GenerateRequest,
    ProfileRequest,
    Rows,
    SpeakerRequest,
    Step,
    TensorRequest,
)
from stapes.engine.metrics.shared_state import SharedState
from stapes.models.prompt import Audio


class FakeStepper:
    """Each of its requests takes `steps` steps, and gets an output in each."""

    def __init__(self, request_type, steps, rig):
        self.request_type, self._steps, self._rig = request_type, steps, rig
        self._left = {}

    @property
    def busy(self):
        return bool(self._left)

    def add(self, request):
        assert isinstance(request, self.request_type)
        self._left[request.id] = self._steps

    def abort(self, request_id):
        self._left.pop(request_id, None)

    def step(self):
        assert self.busy
        ids = list(self._left)
        self._rig.state.set_running(ids)
        self._rig.events.append(("step", ids))
        self._left = {id: left - 1 for id, left in self._left.items() if left > 1}
        return [EngineOutput(id) for id in ids]


class Rig:
    """A core whose model takes three steps and whose speakers take two. It is also the core's profiler."""

    def __init__(self):
        self.state, self.events, self.sent, self.steps = SharedState(), [], [], 0
        steppers = [FakeStepper(GenerateRequest, 3, self), FakeStepper(SpeakerRequest, 2, self)]
        self.core = EngineCore(steppers, self.state, self, self._send)
        self._inbox, self._later = Inbox(), {}

    def _send(self, reports):
        self.sent += reports
        self.events.append(("send", [report.id for report in reports]))

    def handle(self, request):
        return Rows(request.id, b"", 0)

    def run(self, step):
        step()
        self.steps += 1
        for message in self._later.pop(self.steps, []):
            self._inbox.put(message)
        if not self.core.busy and self._inbox.empty():
            self._inbox.put(None)

    def lead(self, *messages, after_step=None):
        """Serve these, and those that arrive during later steps. Gives what the other ranks are told."""
        self._later, told = after_step or {}, []
        for message in messages:
            self._inbox.put(message)
        self.core.lead(self._inbox, told.append)
        return told

    def stepped(self):
        return [ids for event, ids in self.events if event == "step"]


def generate(id):
    return GenerateRequest((), 1, id=id)


def test_busy_steppers_take_turns_and_each_ones_reports_leave_before_the_next_steps():
    rig = Rig()
    rig.lead(generate(1), SpeakerRequest((), "campplus", "", 2), generate(3))
    turns = [[1, 3], [2], [1, 3], [2], [1, 3]]
    assert rig.events == [(event, ids) for ids in turns for event in ("step", "send")]
    assert rig.steps == 3


def test_all_messages_that_arrive_during_a_step_count_in_the_next():
    rig = Rig()
    rig.lead(generate(1), after_step={1: [generate(2), generate(3)], 2: [Abort(2)]})
    assert rig.stepped() == [[1], [1, 2, 3], [1, 3], [3]]


def test_an_abort_reaches_whichever_stepper_has_the_request():
    rig = Rig()
    rig.lead(generate(1), SpeakerRequest((), "campplus", "", 2), Abort(2), Abort(99))
    assert rig.stepped() == [[1]] * 3


def test_a_request_that_no_stepper_takes_fails_alone():
    rig = Rig()
    rig.lead(AudioRequest(Audio(bytes(4)), id=1), generate(2))
    assert rig.sent[0] == Failure(1, "this model has no stepper for AudioRequest")
    assert rig.stepped() == [[2]] * 3


def test_a_hang_up_ends_the_loop_with_work_left():
    rig = Rig()
    rig.lead(generate(1), after_step={1: [None]})
    assert (rig.stepped(), rig.core.busy) == ([[1]], True)


def test_an_idle_engine_has_no_running_request_to_suspect():
    rig = Rig()
    rig.lead(generate(1))
    assert (rig.state.running, rig.state.heartbeat) == ((), 4)


def test_the_profiler_answers_its_own_requests():
    rig = Rig()
    rig.lead(ProfileRequest(start=True, id=5), None)
    assert (rig.sent, rig.steps) == ([Rows(5, b"", 0)], 0)


def test_a_follower_takes_the_models_steps_and_no_others():
    leader, follower, inbox = Rig(), Rig(), Inbox()
    profile = ProfileRequest(start=True, id=4)
    later = {1: [generate(3), TensorRequest(b"", 0, 5), profile], 2: [Abort(1)]}
    told = leader.lead(generate(1), SpeakerRequest((), "campplus", "", 2), after_step=later)
    assert told == [generate(1), Step(), generate(3), profile, Step(), Abort(1), Step(), Step()]
    for message in (*told, generate(6), None):
        inbox.put(message)
    follower.core.follow(inbox)
    assert follower.stepped() == [ids for ids in leader.stepped() if ids != [2]]
