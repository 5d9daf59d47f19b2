"""Boosting, with a model whose probabilities a test writes down. A token is a character."""

from dataclasses import replace

import numpy as np
import pytest

from stapes.models.prompt import BEGINS_WITH_LETTER, ENDS_WITH_LETTER, Boosts
from tests.engine.scripted import ScriptedModel, drain, make_engine, request

PROMPT, STOP = 3, ord("$")
EDGES = bytes((BEGINS_WITH_LETTER + ENDS_WITH_LETTER) * chr(token).isalpha() for token in range(1000))


def boosts(bonuses):
    tokens, lengths = np.int32([ord(c) for term in bonuses for c in term]), np.int32([*map(len, bonuses)])
    return Boosts(
        tokens.tobytes(),
        lengths.tobytes(),
        np.float32([*bonuses.values()]).tobytes(),
        np.int32(range(len(bonuses))).tobytes(),
        EDGES,
    )


class Texts(ScriptedModel):
    """Knows a few texts, each with a log probability. All else is hopeless."""

    def __init__(self, texts):
        super().__init__()
        self._texts = {f"{text}$": logprob for text, logprob in texts.items()}

    def _best(self, start):
        return max((logprob for text, logprob in self._texts.items() if text.startswith(start)), default=-99)

    def offer(self, tokens):
        start = "".join(map(chr, tokens[PROMPT:]))
        letters = sorted({letter for text in self._texts for letter in text})
        pairs = [(ord(letter), self._best(start + letter) - self._best(start)) for letter in letters]
        pairs.sort(key=lambda pair: -pair[1])
        return [pairs[0], *pairs]


def decode(texts, bonuses, count=1, engine=None, **fields):
    stepper = make_engine(Texts(texts), **engine or {})
    for id in range(count):
        stepper.add(request(id, PROMPT, 99, stop_tokens=(STOP,), boosts=boosts(bonuses), **fields))
    [text] = {"".join(map(chr, tokens)) for tokens in drain(stepper).values()}
    return text.removesuffix("$")


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    ("texts", "bonuses", "wanted"),
    [
        ({"a steps b": 0, "a stapes b": -3}, {"stapes": 6}, "a stapes b"),
        ({"a steps": 0, "a stapes": -3}, {"stapes": 6}, "a stapes"),
        ({"a steps b": 0, "a stapes b": -7}, {"stapes": 6}, "a steps b"),
        ({"a steps b": 0, "a staple b": -1}, {"stapes": 6}, "a steps b"),
        ({"a steps b": 0, "a stapesy b": -1}, {"stapes": 6}, "a steps b"),
        ({"insteps b": 0, "instapes b": -1}, {"stapes": 6}, "insteps b"),
        ({"now work it": 0, "new york it": -3}, {"new york": 6}, "new york it"),
        ({"now work it": 0, "new work it": -1}, {"new york": 6}, "now work it"),
        ({"x an y": 0, "x ann y": -2, "x anna y": -2}, {"ann": 4, "anna": 6}, "x anna y"),
        ({"x an y": 0, "x ann y": -2, "x anna y": -2}, {"ann": 6, "anna": 4}, "x ann y"),
        ({"a b ann c": 0, "a ann c": -3}, {"ann": 14}, "a b ann c"),
        ({"ann b c": 0, "ann ann c": -3}, {"ann": 14}, "ann b c"),
        ({"1213": 0, "1243": -3}, {"24": 6}, "1243"),
    ],
    ids=[
        "near",
        "at the end",
        "too far",
        "unfinished",
        "start of a word",
        "end of a word",
        "phrase",
        "unfinished phrase",
        "longer and heavier",
        "shorter and heavier",
        "no shortcut to it",
        "no echo",
        "no spaces",
    ],
)
def test_a_hotword_wins_if_it_is_whole_and_near_enough(texts, bonuses, wanted, beams):
    assert decode(texts, bonuses, beams=beams) == wanted


def test_a_hotword_is_not_added_after_the_end():
    assert decode({"all done": 0, "all done stapes": -3}, {" stapes": 6}) == "all done"


LONG = {
    f"{'la ' * 9}{first} and so on {second} ends": -2 * (first == "stapes") - 2 * (second == "incus")
    for first in ("steps", "stapes")
    for second in ("inks", "incus")
}


@pytest.mark.parametrize("engine", [{}, {"pages": 24}, {"tokens": 8}])
def test_the_text_does_not_depend_on_room_or_neighbours(engine):
    assert decode(LONG, {"stapes": 6, "incus": 6}, 5, engine) == min(LONG, key=LONG.get)


def test_a_draft_changes_nothing_and_forced_tokens_count_in_a_match():
    plain, boosted = max(LONG, key=LONG.get), min(LONG, key=LONG.get)
    for draft in plain, boosted:
        assert decode(LONG, {"stapes": 6, "incus": 6}, draft=tuple(map(ord, draft))) == boosted
    assert decode({"a steps": 0, "a stapes": -3}, {"stapes": 6}, forced=tuple(b"a st")) == "apes"


@pytest.mark.parametrize(
    "fault",
    [
        {"edges": bytes(5)},
        {"lengths": bytes(4)},
        {"bonuses": np.float32("nan").tobytes()},
        {"tokens": b"\xff" * 4},
    ],
)
def test_boosts_that_make_no_sense_are_refused(fault):
    stepper = make_engine(ScriptedModel())
    stepper.add(request(1, boosts=replace(boosts({"a": 1}), **fault)))
    assert "hotwords" in str(drain(stepper)[1])
