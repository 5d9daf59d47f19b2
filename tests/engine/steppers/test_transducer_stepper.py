"""The transducers' stepper, on random Parakeets in int8: neighbours change nothing, and faults stay alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gpu.ours import run_all
from stapes.config.engine_args import make_settings
from stapes.engine.messages import AudioRequest, Failure
from stapes.engine.startup.loader import load_engine
from stapes.engine.transducer.search import TdtSearch, Transcription
from stapes.models.prompt import Audio, Boosts
from stapes.models.registry import open_model
from stapes.utils.priority import LONG
from tests.spoken import RIVER, samples_of

pytestmark = pytest.mark.xdist_group("parakeet")

REQUESTS = [
    AudioRequest(Audio(samples_of(RIVER)[start:][:length].tobytes()), id=id)
    for id, (start, length) in enumerate(
        [(0, 90000), (9000, 1), (20000, 30000), (5000, 70001), (40000, 9000)]
    )
]


@pytest.fixture(scope="module", params=["parakeet-tdt", "parakeet-ctc"])
def start(request, saved):
    def start(**settings):
        return load_engine(make_settings(model=saved(request.param)[0], quantization="int8", **settings))[0]

    return start


@pytest.fixture(scope="module")
def alone(start):
    engine = start()
    return [replace(run_all(engine, [request])[0], id=request.id) for request in REQUESTS]


def reports_of(engine, requests=()):
    for request in requests:
        engine.add(request)
    reports = []
    while engine.busy:
        reports += engine.step()
    return reports


def by_id(reports):
    return sorted(reports, key=lambda report: report.id)


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 2}, {"max_num_batched_tokens": 64}])
@pytest.mark.parametrize("threads", [1, 3])
def test_batches_and_threads_change_no_bit(start, alone, settings, threads):
    engine, before = start(**settings), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert by_id(reports_of(engine, REQUESTS)) == alone
    finally:
        torch.set_num_threads(before)
    assert len(alone[0].tokens) > 5


@pytest.fixture(scope="module")
def boosted(saved):
    """From a bonus to the requests, with every other token and a few pairs as hotwords."""
    size = open_model(make_settings(model=saved("parakeet-tdt")[0]))[1].vocab_size
    tokens, lengths = (
        np.int32([*range(0, size - 2, 2), *range(8)]),
        [1] * len(range(0, size - 2, 2)) + [2] * 4,
    )

    def boosted(bonus):
        bonuses = np.full(len(lengths), bonus, np.float32)
        boosts = Boosts(
            tokens.tobytes(),
            np.int32(lengths).tobytes(),
            bonuses.tobytes(),
            np.int32(range(len(lengths))).tobytes(),
            bytes(size),
        )
        return [replace(request, boosts=boosts) for request in REQUESTS]

    return boosted


def test_the_search_for_hotwords_equals_the_plain_one_while_they_gain_nothing(start, alone, boosted):
    found = by_id(reports_of(start(), boosted(1e-9)))
    assert [(each.tokens, each.spans) for each in found] == [(each.tokens, each.spans) for each in alone]


def test_hotwords_change_only_their_own_request(start, alone, boosted):
    requests = [*boosted(3)[:3], *REQUESTS[3:]]
    together = by_id(reports_of(start(), requests))
    assert together == [*(reports_of(start(), [request])[0] for request in requests[:3]), *alone[3:]]
    assert together[0].tokens != alone[0].tokens


def test_the_token_limit_is_kept_and_reported(start, alone):
    [output] = reports_of(start(), [replace(REQUESTS[0], max_tokens=3)])
    assert (output.tokens, output.finish_reason) == (alone[0].tokens[:3], "length")


def test_groups_take_turns(start):
    requests = [replace(REQUESTS[4], id=id, group=id // 3) for id in range(5)]
    assert [report.id for report in reports_of(start(max_num_seqs=1), requests)] == [0, 3, 1, 4, 2]


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_leaves_the_others_unchanged(start, alone, steps):
    engine = start(max_num_batched_tokens=64)
    for request in REQUESTS:
        engine.add(request)
    early = engine.step() if steps else []
    engine.abort(3)
    assert by_id(early + reports_of(engine)) == [*alone[:3], alone[4]]


@pytest.mark.parametrize(
    "change",
    [
        {"audio": Audio(b"")},
        {"audio": Audio(b"abc")},
        {"audio": Audio(bytes(4 * 480001))},
        {"audio": Audio(np.full(900, np.nan, np.float32).tobytes())},
    ],
)
def test_a_bad_request_is_refused_alone(start, alone, change):
    *good, bad = by_id(reports_of(start(), [*REQUESTS[:4], replace(REQUESTS[4], **change)]))
    assert good == alone[:4]
    assert isinstance(bad, Failure)


@pytest.mark.parametrize("complaint", ["injected", "not finite"])
def test_a_fault_in_a_step_fails_only_its_request(start, alone, monkeypatch, complaint):
    engine = start()
    encode = engine._model.encode

    def faulty(clips):
        if REQUESTS[2].audio in clips and complaint == "injected":
            raise RuntimeError("injected")
        spoilt = Audio(np.full(30000, np.nan, np.float32).tobytes())
        return encode([spoilt if clip == REQUESTS[2].audio else clip for clip in clips])

    monkeypatch.setattr(engine._model, "encode", faulty)
    reports = by_id(reports_of(engine, REQUESTS))
    assert complaint in reports.pop(2).reason
    assert reports == alone[:2] + alone[3:]
    monkeypatch.undo()
    assert by_id(reports_of(engine, REQUESTS)) == alone


class Stutterer:
    """A TDT model that always writes token 0 and stays on its row."""

    blank, vocab_size, durations, max_symbols, row_size, state_size = 1, 2, (0, 1), 3, 1, 1

    def predict(self, tokens, states):
        return states

    def join(self, rows, states):
        return torch.tensor([[1.0, 0, 1, 0]]).expand(len(rows), -1)


def test_a_model_that_stays_on_a_row_is_moved_on():
    search, transcription = TdtSearch(Stutterer(), 1, 2, torch.device("cpu")), Transcription(2)
    search.start([transcription], torch.zeros(2, 1))
    for _ in range(10):
        search.advance()
    assert ([start for start, _ in transcription.spans], transcription.finish_reason) == (
        [0] * 3 + [1] * 3,
        "stop",
    )


def test_a_clip_passes_long_recordings_between_two_layers_and_no_bit_changes(start, alone):
    engine = start()
    for request in REQUESTS[:4]:
        engine.add(replace(request, priority=LONG))
    assert engine.step() == []
    engine.add(REQUESTS[4])
    assert engine.step() == alone[4:]
    engine.abort(0)
    assert by_id(reports_of(engine)) == alone[1:4]
