from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stapes.models.files import ModelFiles
from stapes.models.tokenizer import ByteTokenizer
from stapes.models.whisper.folding import plan_rows
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.models.forced import forced_logits
from tests.spoken import DOOR, samples_of

BASE = "openai/whisper-base"


def test_every_row_is_stood_for_once_and_all_audio_is_kept():
    for audio_rows in range(1, 1501):
        plan = plan_rows(audio_rows, 1500)
        rows, weights = plan.rows.tolist(), plan.weights.tolist()
        assert sum(weights) == 1500
        assert all(
            end - weight <= row < end
            for row, weight, end in zip(rows, weights, accumulate(weights), strict=True)
        )
        assert weights[:audio_rows] == [1] * audio_rows
        assert len(rows) == min(max(audio_rows, 75) + 125, 1500)


@given(st.integers(1, 1500), st.lists(st.tuples(*[st.integers(-1000, 500_000)] * 2), max_size=5))
def test_only_rows_that_lie_wholly_in_a_pause_are_folded(audio_rows, pauses):
    plan = plan_rows(audio_rows, 1500, tuple(pauses))
    ends = plan.weights.cumsum()
    assert (ends[-1], plan.rows[0]) == (1500, 0)
    assert ((ends - plan.weights <= plan.rows) & (plan.rows < ends)).all()
    for row, index in enumerate(plan.index_of_rows()):
        assert ends[index] - plan.weights[index] <= row < ends[index]
        if plan.weights[index] > 1:
            assert any(start <= row * 320 and (row + 1) * 320 <= stop for start, stop in pauses)


def test_a_pause_keeps_a_third_of_its_rows():
    assert plan_rows(500, 1500, ()).num_own - plan_rows(500, 1500, ((32000, 32000 + 90 * 320),)).num_own == 60


def test_folding_keeps_the_distribution_and_needs_its_weights(monkeypatch):
    tokens = [50258, 50259, 50359, 50363, *ByteTokenizer(ModelFiles(BASE)).encode(" " + DOOR.text)]

    def logprobs(fold):
        logits = forced_logits(BASE, make_backend(Precision()), [samples_of(DOOR)], tokens, fold=fold)
        return logits[0, 3:].log_softmax(1)

    def divergence():
        return float((exact.exp() * (exact - logprobs(fold=True))).sum(1).mean())

    exact = logprobs(fold=False)
    weighted = divergence()
    assert weighted == pytest.approx(0, abs=0.005)

    def unweighted(audio_rows, window, pauses=None):
        plan = plan_rows(audio_rows, window, pauses)
        return plan._replace(weights=np.ones_like(plan.weights))

    monkeypatch.setattr("stapes.models.whisper.config.plan_rows", unweighted)
    assert divergence() > 5 * weighted
