"""Steps that are queued before the tokens of the one before are known."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.engine.decoder.overlap import OverlappedStepper
from stapes.engine.decoder.scheduler import Limits
from stapes.models.prompt import Choice, Tokens
from tests.engine.scripted import (
    MAX_LENGTH,
    ScriptedModel,
    Spec,
    collect,
    drain,
    expected_tokens,
    next_token,
    request,
)


class Launched:
    def __init__(self, step, outcomes, fails):
        self.step, self._fails = step, fails
        self.by_sequence = {item.sequence: outcome for item, outcome in zip(step, outcomes, strict=True)}

    def outcomes(self, wanted):
        if self._fails:
            raise MemoryError
        return [self.by_sequence[item.sequence] for item in wanted]


class QueuedModel(ScriptedModel):
    """It runs a step as it is launched, which is the order that a device keeps."""

    def __init__(self, faults=()):
        super().__init__()
        self.ahead, self.timed, self._faults = 0, [], faults

    def launch(self, step, after=None):
        self.ahead += after is not None
        fed = [item for item in step if after and item.sequence in after.by_sequence]
        assert fed == step[: len(fed)]
        for item in fed:
            assert len(item.sequence.tokens) == item.start
            item.sequence.tokens.append(after.by_sequence[item.sequence].candidates[0][0][0])
        outcomes = self.run(step)
        for item in fed:
            item.sequence.tokens.pop()
        return Launched(step, outcomes, len(step) > 2 and len(self.steps) in self._faults)

    def launch_token_times(self, sequences):
        self.timed.append(len(sequences))
        if any(sequence.request.id == 98 for sequence in sequences):
            raise MemoryError
        return [self.token_times(s).copy if s.request.id != 99 else lambda: 1 / 0 for s in sequences]


def make_engine(model, pages=100, sequences=8, tokens=512):
    return OverlappedStepper(
        Spec(), model, Limits(pages, sequences, tokens, 10**6, draft_tokens_per_step=5), MAX_LENGTH
    )


def choosing(plain):
    """With a choice and a token after its prompt, as Whisper has to detect a language; and what it gives."""
    audio, tokens = plain.prompt
    chosen = next_token(tokens.ids)
    expected = expected_tokens(replace(plain, prompt=[audio, Tokens((*tokens.ids, chosen, 4))]))
    return replace(plain, prompt=[audio, tokens, Choice((chosen,)), Tokens((4,))]), expected


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40),
            st.integers(1, 130),
            st.integers(1, 200),
            st.sampled_from(["", "cancel", "draft", "choice", "isolated"]),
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
        if kind == "draft":
            plain = replace(plain, draft=(*wanted[id][:3], 7))
        if kind == "choice":
            plain, wanted[id] = choosing(plain)
        engine.add(replace(plain, timed=kind != "cancel", isolated=kind == "isolated"))
        for _ in range(pause):
            collect(engine.step(), results)
        if kind == "cancel":
            engine.abort(id)
            wanted[id] = wanted[id][: len(results.setdefault(id, []))]
    assert drain(engine, results) == wanted
    assert engine.scheduler.free_pages == pages


def test_all_steps_but_the_first_are_queued_ahead():
    engine = make_engine(model := QueuedModel())
    for id in range(3):
        engine.add(request(id, output=100 - 20 * id))
    for _ in range(10):
        engine.step()
    engine.add(request(3))
    drain(engine)
    assert len(model.steps) - model.ahead == 1


def test_a_lone_newcomer_to_a_crowd_waits_only_a_few_steps():
    engine = make_engine(model := QueuedModel(), sequences=32)
    for id in range(20):
        engine.add(request(id, output=100))
    engine.step()
    engine.add(request(20))
    drain(engine)
    assert [n for n, step in enumerate(model.steps) for item in step if item.start == 0] == [0] * 20 + [10]


def test_times_follow_a_step_later_and_fail_alone():
    engine = make_engine(QueuedModel())
    for id in (1, 99):
        engine.add(replace(request(id, output=1), timed=True))
    assert (engine.step(), engine.busy, engine.scheduler.free_pages) == ([], True, 100)
    timed, failure = engine.step()
    assert (timed.spans, "division" in failure.reason, engine.busy) == (((1, 1), (1, 1)), True, False)


def test_a_stream_of_newcomers_that_choose_a_language_does_not_stop_the_queueing():
    engine = make_engine(model := QueuedModel(), sequences=32)
    engine.add(request(0, output=100))
    for id in range(1, 30):
        engine.step()
        engine.add(choosing(request(id))[0])
    drain(engine)
    assert len(model.steps) - model.ahead == 1


def test_those_that_end_together_are_timed_together_and_still_fail_alone():
    engine = make_engine(model := QueuedModel())
    for id in (1, 2, 98):
        engine.add(replace(request(id, output=1), timed=True))
    results = drain(engine)
    assert (model.timed, len(results[1]), len(results[2])) == ([3, 1, 1, 1], 1, 1)
    assert "MemoryError" in results[98].reason


def test_a_newcomer_that_cannot_run_does_not_fail_the_sequence_whose_step_it_follows():
    class Picky(QueuedModel):
        def launch(self, step, after=None):
            if any(item.sequence.request.id == 1 for item in step):
                raise MemoryError
            return super().launch(step, after)

    engine, results = make_engine(Picky()), {}
    engine.add(running := request(0, output=20))
    collect(engine.step(), results)
    engine.add(request(1))
    drain(engine, results)
    assert results[0] == expected_tokens(running)
    assert "MemoryError" in results[1].reason


def test_a_fault_in_a_step_that_others_have_left_does_not_fail_the_one_who_stayed():
    engine, results = make_engine(QueuedModel(faults={2})), {}
    for id in range(3):
        engine.add(request(id, output=20))
    collect(engine.step(), results)
    engine.abort(1), engine.abort(2)
    assert drain(engine, results)[0] == expected_tokens(request(0, output=20))
