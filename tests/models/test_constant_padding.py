import numpy as np
import pytest
import torch

from stapes import LLM
from stapes.engine.probe import degraded_clips
from stapes.engine.startup.self_check import TeacherForcer, mean_divergence
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio
from stapes.models.registry import open_family
from stapes.models.whisper import constant_padding
from stapes.models.whisper.constant_padding import pick_rows
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.spoken import DOOR, KEYS, RIVER, samples_of

REFERENCE = Audio(DOOR.pcm(24000))


@pytest.fixture(scope="module")
def family():
    return open_family(ModelFiles("openai/whisper-tiny"))


@pytest.fixture(scope="module")
def model(family):
    return family.build(family.checkpoint(), make_backend(Precision(torch.float16, int8=True)))


@pytest.mark.parametrize("start", [100, 777, 1435, 1436, 1490, 1500])
def test_picked_rows_stand_for_all_and_leave_out_none_that_attention_rests_on(start):
    importance = np.random.default_rng(0).uniform(0.3, 1, 1500).astype(np.float32)
    sinks = [120, 800, 1495]
    importance[sinks] = 1000
    rows, bias = pick_rows(importance, start, 64)
    assert len(rows) == min(64, 1500 - start)
    assert (np.diff(rows, prepend=start) >= 0).all()
    assert np.exp(bias).sum() == pytest.approx(1500 - start, rel=0.1)
    assert all(bias[rows == sink].tolist() == [0] for sink in sinks if sink >= start)


@pytest.mark.parametrize("layers", [2, 4])
def test_a_clip_has_the_same_bits_in_any_batch_and_an_unfolded_one_is_untouched(family, model, layers):
    clips = [
        Audio(KEYS.pcm(300), True, ()),
        Audio(RIVER.pcm(80000), False),
        Audio(RIVER.pcm(80000), True, ((8000, 24000), (79000, 99000))),
        Audio(np.resize(samples_of(KEYS), 470_000).tobytes(), True),
    ]
    model.use_constant_padding(REFERENCE, 0)
    unfolded = model.encode(clips[1:2]).rows
    model.use_constant_padding(REFERENCE, layers)
    alone, together = [model.encode([clip]) for clip in clips], model.encode(clips)
    assert torch.equal(together.rows, torch.cat([each.rows for each in alone]))
    assert torch.equal(together.key_bias, torch.cat([each.key_bias for each in alone]))
    assert torch.equal(alone[1].rows, unfolded)
    wanted = [family.spec.audio_rows(len(clip.samples), clip.fold, clip.pauses) for clip in clips]
    assert [len(each.rows) for each in alone] == wanted


def test_it_keeps_the_distribution_and_needs_its_weights(family, model, monkeypatch):
    def logits(fold):
        return [TeacherForcer(family).logits(model, c, fold=fold, dtype=torch.int8) for c in degraded_clips()]

    def divergence():
        model.use_constant_padding(REFERENCE, 4)
        return mean_divergence(list(zip(unfolded, logits(True), strict=True)))

    def unweighted(*arguments):
        rows, bias = pick_rows(*arguments)
        return rows, 0 * bias

    unfolded = logits(False)
    assert divergence() < 0.01
    monkeypatch.setattr(constant_padding, "pick_rows", unweighted)
    assert divergence() > 0.02


def test_words_after_a_folded_pause_keep_their_times():
    pause = np.zeros(24000, np.float32)
    audio = np.concatenate([samples_of(DOOR), pause, samples_of(KEYS)])
    with LLM("openai/whisper-base") as folding, LLM("openai/whisper-base", fold="off") as plain:
        found, wanted = (llm.transcribe(audio, language="en").words for llm in (folding, plain))
    assert [word.word for word in found] == [word.word for word in wanted]
    assert [word.start for word in found] == pytest.approx([word.start for word in wanted], abs=0.15)
