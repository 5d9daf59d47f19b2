import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.engine.messages import GenerateRequest
from stapes.models.prompt import Audio, Choice, Embeddings, Tokens
from tests.engine.scripted import ScriptedModel, collect, drain, expected_tokens, make_engine, request

ARRIVAL = st.tuples(st.integers(1, 130), st.integers(1, 150), st.integers(1, 128), st.integers(0, 2))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(ARRIVAL, st.integers(0, 20), st.none() | st.integers(0, 9)), min_size=1, max_size=10),
    st.integers(6, 16),
    st.integers(1, 6),
    st.sampled_from([3, 64, 512]),
    st.sampled_from([20, 1000]),
)
def test_any_traffic_gives_the_solitary_output_and_returns_every_page(events, pages, sequences, tokens, rows):
    model = ScriptedModel()
    engine = make_engine(model, pages, sequences, tokens, rows)
    wanted, results = {}, {}
    for id, (arrival, steps, cancelled) in enumerate(events):
        engine.add(added := request(id, *arrival))
        wanted[id] = expected_tokens(added)
        for _ in range(steps):
            collect(engine.step(), results)
        if cancelled in wanted:
            engine.abort(cancelled)
            wanted[cancelled] = wanted[cancelled][: len(results.setdefault(cancelled, []))]
    assert drain(engine, results) == wanted
    assert engine.scheduler.free_pages == pages
    assert all(
        len(step) <= sequences and sum(w.stop - w.start for w in step) <= tokens for step in model.steps
    )


@settings(max_examples=60)
@given(
    st.lists(st.tuples(ARRIVAL, st.booleans(), st.none() | st.integers(0, 140)), max_size=8),
    st.integers(6, 16),
)
def test_faults_at_any_position_leave_the_others_whole_and_suspects_run_alone(arrivals, pages):
    class Faulty(ScriptedModel):
        def run(self, step):
            ids = [item.sequence.request.id for item in step]
            assert list(engine.shared_state.running) == ids
            outcomes = super().run(step)
            if any(item.stop > faults.get(item.sequence.request.id, math.inf) for item in step):
                raise MemoryError
            return outcomes

    engine = make_engine(model := Faulty(), pages, tokens=64)
    requests = [
        replace(request(id, *arrival), isolated=isolated)
        for id, (arrival, isolated, _) in enumerate(arrivals)
    ]
    faults = {id: position for id, (*_, position) in enumerate(arrivals) if position is not None}
    for each in requests:
        engine.add(each)
    results = drain(engine)
    for each in requests:
        wanted = expected_tokens(each)
        if len(each.prompt[1].ids) + len(wanted) - 1 > faults.get(each.id, math.inf):
            assert "MemoryError" in results[each.id].reason
        else:
            assert results[each.id] == wanted
    assert engine.scheduler.free_pages == pages
    assert all(
        len(step) == 1 or not any(item.sequence.request.isolated for item in step) for step in model.steps
    )


def test_a_full_pool_preempts_and_recomputes():
    engine = make_engine(ScriptedModel(), pages=7)
    requests = [request(id, output=190) for id in range(32)]
    for each in requests:
        engine.add(each)
    assert drain(engine) == {each.id: expected_tokens(each) for each in requests}
    assert engine.scheduler.preemptions > 0


def admissions(model):
    return [(n, w.sequence.request.id) for n, step in enumerate(model.steps) for w in step if w.start == 0]


def test_groups_take_turns():
    engine = make_engine(model := ScriptedModel(), sequences=1)
    for id in range(7):
        engine.add(request(id, group=id // 5))
    drain(engine)
    assert [id for _, id in admissions(model)] == [0, 5, 1, 6, 2, 3, 4]


def test_running_sequences_take_steps_between_encodings():
    engine = make_engine(model := ScriptedModel(), rows=25)
    for id in range(3):
        engine.add(request(id, output=20, rows=100))
    drain(engine)
    assert admissions(model) == [(0, 0), (4, 1), (8, 2)]


@pytest.mark.parametrize("fault", ["exception", "nan", "timing"])
def test_a_failing_request_fails_alone(fault):
    class Faulty(ScriptedModel):
        def run(self, step):
            outcomes = super().run(step)
            for item, outcome in zip(step, outcomes, strict=True):
                if item.sequence.request.id == 3 and item.start > 3:
                    if fault == "exception":
                        raise MemoryError("out of luck")
                    if fault == "nan":
                        outcome.candidates = [[(0, math.nan)]]
            return outcomes

        def token_times(self, sequence):
            raise MemoryError("out of luck")

    engine = make_engine(Faulty())
    requests = [request(id, timed=id == 3) for id in range(6)]
    for each in requests:
        engine.add(each)
    results = drain(engine)
    assert ("not finite" if fault == "nan" else "out of luck") in results.pop(3).reason
    assert results == {each.id: expected_tokens(each) for each in requests if each.id != 3}
    assert engine.scheduler.free_pages == 100


CLIP, START = Audio(bytes(40)), Tokens((1,))
REFUSED = {
    "from 1 to 128 samples, not 129": [Audio(bytes(4 * 129)), START],
    "from 1 to 128 samples, not 0": [Audio(b""), START],
    "audio holds NaN": [Audio(np.float32("nan").tobytes()), START],
    "takes one clip, not 0": [START],
    "token 1000 is outside": [CLIP, Tokens((1000,))],
    "token -1 is outside": [CLIP, START, Choice((-1,))],
    "must begin with": [CLIP, Choice((1,))],
    "rows of 16 values": [CLIP, Embeddings(bytes(32), 8)],
    "takes 200 positions": [CLIP, Tokens((1,) * 200)],
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_admission_refuses_before_the_model_runs(complaint):
    engine = make_engine(model := ScriptedModel())
    engine.add(GenerateRequest(REFUSED[complaint], 5))
    failure = drain(engine)[0]
    assert failure.invalid
    assert complaint in failure.reason
    assert model.steps == []
