from itertools import accumulate

import pytest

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
        rows, weights = plan_rows(audio_rows, 1500)
        assert sum(weights) == 1500
        assert all(
            end - weight <= row < end
            for row, weight, end in zip(rows, weights, accumulate(weights), strict=True)
        )
        assert weights[:audio_rows] == [1] * audio_rows
        assert len(rows) == min(audio_rows + 125, 1500)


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

    def unweighted(audio_rows, window):
        rows, _ = plan_rows(audio_rows, window)
        return rows, [1] * len(rows)

    monkeypatch.setattr("stapes.models.whisper.config.plan_rows", unweighted)
    assert divergence() > 5 * weighted
