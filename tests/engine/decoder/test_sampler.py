import math
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from stapes.engine.decoder.sampler import Sampled
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.models.prompt import Choice, Embeddings, Tokens
from tests.engine.scripted import Spec

LOGITS = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()


def sample(logits, beams):
    return Sampled(logits, beams).candidates()


def sequence(prompt=None, request=None, **sampling):
    return Sequence(
        GenerateRequest(prompt or [Tokens((0,))], 9, Sampling(**sampling), **request or {}), Spec()
    )


def tokens(*sequences, logits=LOGITS):
    return [
        token for [(token, _)] in sample(logits.repeat(len(sequences), 1), [(s, s.tokens) for s in sequences])
    ]


def test_each_row_follows_its_own_request():
    assert tokens(
        sequence(),
        sequence(request={"suppressed": (1, 3)}),
        sequence(request={"suppressed_first": (1,)}),
        sequence(request={"suppressed_first": (1,), "forced": (0,)}),
        sequence([Tokens((0,)), Choice((0, 2))], temperature=2),
        sequence(request={"forced": (1,)}, presence_penalty=0.2),
        sequence(request={"forced": (1, 1)}, presence_penalty=0.2),
        sequence(request={"forced": (1, 1)}, frequency_penalty=0.2),
    ) == [1, 4, 3, 1, 0, 1, 1, 3]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 5e-324}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.3, 0.15]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    counts = Counter(tokens(*(sequence(**{"temperature": 1, **settings}, seed=seed) for seed in range(3000))))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.03
    )


def test_a_draw_depends_on_seed_key_and_position_and_not_on_the_batch():
    flat = torch.zeros(1000)
    variants = [
        sequence(temperature=1, seed=1),
        sequence(temperature=1, seed=2),
        sequence(request={"seed_key": (1,)}, temperature=1, seed=1),
        sequence(request={"forced": (0,)}, temperature=1, seed=1),
    ]
    together = tokens(*variants, logits=flat)
    assert together == [tokens(variant, logits=flat)[0] for variant in variants]
    assert len(set(together)) == 4


def test_the_repetition_penalty_is_transformers_and_skips_positions_without_ids():
    logits, history = torch.tensor([[2.0, -1.0, 1.7, 0.5]]), (0, 1, 1)
    wanted = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([history]), logits.clone()).log_softmax(1)[0]
    penalised = sequence([Embeddings(bytes(128), 16)], {"forced": history}, repetition_penalty=1.3)
    assert sample(logits, [(penalised, penalised.tokens)]) == [[(2, pytest.approx(float(wanted[2])))]]


@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_logits_give_nan_for_their_row_alone(temperature):
    logits = LOGITS.repeat(3, 1)
    logits[0, 2], logits[2, 2] = torch.nan, torch.inf
    drawing = sequence(temperature=temperature, top_p=0.9, top_k=3)
    results = sample(logits, [(drawing, drawing.tokens)] * 3)
    assert [math.isnan(logprob) for [(_, logprob)] in results] == [True, False, True]
