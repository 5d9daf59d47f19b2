"""Beam search in the engine, against a plain loop that has no pages to get wrong."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.engine.messages import Failure
from tests.engine.scripted import MAX_LENGTH, ScriptedModel, drain, expected_tokens, make_engine, request

STOP = 0


def offer(tokens):
    """Stops are rare, so that searches run over several pages."""
    chance = random.Random(hash(tuple(tokens)))
    offered = [STOP if chance.random() < 0.02 else 1, *chance.sample(range(2, 50), 5)]
    chance.shuffle(offered)
    return list(zip(offered, sorted((-3 * chance.random() for _ in offered), reverse=True), strict=True))


class Branching(ScriptedModel):
    def offer(self, tokens):
        return [offer(tokens)[0], *offer(tokens)]


def plain_search(prompt, width, max_tokens, penalty):
    live, ended = [(0.0, [])], []
    while len(ended) < width:
        options = [
            (score + logprob, [*tokens, token])
            for score, tokens in live
            for token, logprob in offer(prompt + tokens)
        ]
        options.sort(key=lambda option: -option[0])
        ended += [option for option in options[:width] if option[1][-1] == STOP]
        live = [option for option in options if option[1][-1] != STOP][:width]
        if len(live[0][1]) >= min(max_tokens, MAX_LENGTH - len(prompt)):
            ended.append(live[0])
            break
    return max(ended, key=lambda option: option[0] / len(option[1]) ** penalty)[1]


def search(id, width, prompt=3, output=150, **fields):
    return replace(request(id, prompt, output, rows=100), beams=width, stop_tokens=(STOP,), **fields)


@settings(max_examples=40)
@given(
    shapes=st.lists(
        st.tuples(st.integers(2, 5), st.integers(1, 70), st.integers(1, 190)), min_size=1, max_size=4
    ),
    pages=st.sampled_from([22, 200]),
    tokens_per_step=st.sampled_from([3, 512]),
    penalty=st.sampled_from([0, 1, 2]),
)
def test_searches_match_a_plain_loop_however_they_are_scheduled(shapes, pages, tokens_per_step, penalty):
    engine = make_engine(Branching(), pages=pages, tokens=tokens_per_step)
    for id, shape in enumerate(shapes, start=1):
        engine.add(search(id, *shape, length_penalty=penalty))
    assert drain(engine) == {
        id: plain_search([id] * prompt, width, output, penalty)
        for id, (width, prompt, output) in enumerate(shapes, start=1)
    }
    assert engine.scheduler.free_pages == pages


def test_beams_share_the_audio():
    engine = make_engine(model := Branching(), pages=100)
    engine.add(search(1, 5))
    engine.step()
    engine.step()
    assert len(model.steps[-1][0].sequence.beams) == 5
    assert engine.scheduler.free_pages == 100 - 2 - 5


@pytest.mark.parametrize("id", range(1, 9))
def test_the_winner_is_what_gets_timed(id):
    engine = make_engine(Branching())
    engine.add(search(id, 4, timed=True))
    reports = []
    while engine.busy:
        reports += engine.step()
    [report] = reports
    assert list(report.tokens) == plain_search([id] * 3, 4, 150, 1)
    assert report.spans == tuple(pairwise((id, id, id, *report.tokens[:-1])))


def test_more_beams_than_the_pool_can_hold_are_refused_and_others_go_on():
    engine = make_engine(ScriptedModel(), pages=9)
    engine.add(search(1, 3))
    engine.add(request(2))
    results = drain(engine)
    assert isinstance(results[1], Failure)
    assert "room for 2 beams, not 3" in results[1].reason
    assert results[2] == expected_tokens(request(2))


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_ends_when_it_has_repeated_itself_for_long(beams):
    class Looping(ScriptedModel):
        def offer(self, tokens):
            return [(1 + len(tokens) % 5, -0.1)] * 2 + [(token, -9.0) for token in (7, 8, 9)]

    engine = make_engine(Looping())
    engine.add(search(1, beams, max_repeat_tokens=40, tokens_per_report=999))
    while not (reports := engine.step()):
        pass
    assert (reports[0].finish_reason, len(reports[0].tokens)) == ("repetition", 40)
