"""Steps that are queued before the tokens of the one before are known."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.engine.overlap import OverlappedEngine
from stapes.engine.scheduler import Limits
from tests.engine.scripted import MAX_LENGTH, ScriptedModel, Spec, collect, drain, expected_tokens, request


class Launched:
    def __init__(self, step, outcomes, fails):
        self.step, self._fails = step, fails
        self.by_sequence = {work.sequence: outcome for work, outcome in zip(step, outcomes, strict=True)}

    def outcomes(self, wanted):
        if self._fails:
            raise MemoryError
        return [self.by_sequence[work.sequence] for work in wanted]


class QueuedModel(ScriptedModel):
    """It runs a step as it is launched, which is the order that a device keeps."""

    def __init__(self, faults=()):
        super().__init__()
        self.ahead, self._faults = 0, faults

    def launch(self, step, after=None):
        self.ahead += after is not None
        for work in step if after else ():
            assert len(work.sequence.tokens) == work.start
            work.sequence.tokens.append(after.by_sequence[work.sequence].candidates[0][0][0])
        outcomes = self.run(step)
        for work in step if after else ():
            work.sequence.tokens.pop()
        return Launched(step, outcomes, len(step) > 2 and len(self.steps) in self._faults)

    def launch_times(self, sequence):
        times = self.times(sequence)
        return lambda: times if sequence.request.id != 99 else 1 / 0


def make_engine(model, pages=100, sequences=8, tokens=512):
    return OverlappedEngine(
        Spec(), model, Limits(pages, sequences, tokens, 10**6, drafted_per_step=5), MAX_LENGTH
    )


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40),
            st.integers(1, 130),
            st.integers(1, 200),
            st.sampled_from(["", "cancel", "draft"]),
        ),
        max_size=8,
    ),
    st.integers(6, 20),
    st.integers(1, 5),
    st.sampled_from([3, 64, 512]),
    st.sets(st.integers(1, 200), max_size=30),
)
def test_any_traffic_gives_the_same_tokens_and_frees_every_page(arrivals, pages, sequences, tokens, faults):
    engine, wanted, results = make_engine(QueuedModel(faults), pages, sequences, tokens), {}, {}
    for id, (pause, prompt, output, kind) in enumerate(arrivals):
        wanted[id] = expected_tokens(plain := request(id, prompt, output))
        engine.add(replace(plain, draft=(*wanted[id][:3], 7) * (kind == "draft"), timed=kind != "cancel"))
        for _ in range(pause):
            collect(engine.step(), results)
        if kind == "cancel":
            engine.cancel(id)
            wanted[id] = wanted[id][: len(results.setdefault(id, []))]
    assert drain(engine, results) == wanted
    assert engine.scheduler.free_pages == pages


def test_all_steps_but_those_that_admit_are_queued_ahead():
    engine = make_engine(model := QueuedModel())
    for id in range(3):
        engine.add(request(id, output=100 - 20 * id))
    for _ in range(10):
        engine.step()
    engine.add(request(3))
    drain(engine)
    assert len(model.steps) - model.ahead == 2


def test_a_lone_newcomer_to_a_crowd_waits_only_a_few_steps():
    engine = make_engine(model := QueuedModel(), sequences=32)
    for id in range(20):
        engine.add(request(id, output=100))
    engine.step()
    engine.add(request(20))
    drain(engine)
    assert [n for n, step in enumerate(model.steps) for work in step if work.start == 0] == [0] * 20 + [10]


def test_times_follow_a_step_later_and_fail_alone():
    engine = make_engine(QueuedModel())
    for id in (1, 99):
        engine.add(replace(request(id, output=1), timed=True))
    assert (engine.step(), engine.busy, engine.scheduler.free_pages) == ([], True, 100)
    progress, failure = engine.step()
    assert (progress.times, "division" in failure.reason, engine.busy) == ([1, 1, 1], True, False)
