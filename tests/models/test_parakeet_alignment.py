"""Parakeet's alignment heads: where they look, and the times that follow from it."""

import pytest
import torch

from benchmarks.gpu.ours import run_all
from benchmarks.meeting_times import start_errors
from stapes import LLM
from stapes.config.engine_args import make_settings
from stapes.engine.messages import AudioRequest
from stapes.engine.startup.loader import load_engine
from stapes.models.parakeet.alignment import REACH, AlignmentHeads, attention_centres
from stapes.models.prompt import Audio
from stapes.ops.backend import Precision
from stapes.ops.reference import ReferenceBackend
from tests.shared_speech import manifest, needs_speech
from tests.spoken import RIVER, samples_of

pytestmark = pytest.mark.xdist_group("parakeet")

REQUEST = AudioRequest(Audio(samples_of(RIVER).tobytes()))


@pytest.fixture
def with_heads(saved, monkeypatch):
    def with_heads(gain, offset):
        monkeypatch.setattr("stapes.models.parakeet.family.ParakeetFamily._is_v3", True)
        heads = AlignmentHeads(((0, 1), (1, 0)), gain, offset)
        monkeypatch.setattr("stapes.models.parakeet.alignment.TDT_V3", heads)
        return str(saved("parakeet-tdt")[0])

    return with_heads


def test_a_centre_is_the_mean_row_that_the_head_attends_to_in_its_own_clip():
    offsets = torch.tensor([0, REACH + 1, REACH + 2, 2 * REACH + 1])
    rows = torch.arange(2 * REACH + 1.0)
    (q, k), positions, bias = torch.randn(2, len(rows), 16), torch.randn(16, 21), torch.randn(16)
    values = rows[:, None].expand(-1, 16)
    attended = ReferenceBackend(Precision()).relative_attention(q, k, values, positions, bias, offsets, 16)
    torch.testing.assert_close(attention_centres(q, k, positions, bias, offsets), attended[:, 0] - rows)


def test_neighbours_change_no_shift(with_heads):
    engine, _ = load_engine(make_settings(model=with_heads(3, 0), quantization="int8"))
    [alone] = run_all(engine, [REQUEST])
    together = run_all(engine, [AudioRequest(Audio(REQUEST.audio.pcm[:40000])), REQUEST])
    assert together[1].shifts == alone.shifts
    assert len(set(alone.shifts)) > 3


def test_words_move_by_their_shifts_and_stay_in_order_within_the_clip(with_heads):
    def words(gain, offset):
        with LLM(with_heads(gain, offset), quantization="int8") as llm:
            return llm.transcribe(RIVER.path, vad_filter=False, fallback=False).words

    moves = sorted(b.start - a.start for a, b in zip(words(0, 0), words(0, 2), strict=True))
    assert moves[len(moves) // 2] == pytest.approx(0.16, abs=0.002)
    times = [
        0,
        *(time for word in words(40, 0) for time in (word.start, word.end)),
        len(REQUEST.audio.samples) / 16000,
    ]
    assert times == sorted(times)


@pytest.mark.slow
@needs_speech
def test_the_real_heads_time_a_meeting_that_they_were_not_chosen_on():
    [meeting] = [row for row in manifest("meetings/manifest.jsonl") if "ES2004a" in str(row["audio"])]
    with LLM("parakeet") as llm:
        found = [(word.word, word.start) for word in llm.transcribe(meeting["audio"]).words]
    errors = start_errors(found, [(word["word"], word["start"]) for word in meeting["words"]])
    assert sum(abs(error) <= 0.1 for error in errors) > 0.85 * len(errors) > 200
