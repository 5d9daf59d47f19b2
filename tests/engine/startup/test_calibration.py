import pytest
import torch

from stapes import LLM, SamplingParams
from stapes.engine.startup import self_check
from stapes.engine.startup.calibration import build_model
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.ops.backend import LinearWeights, Precision
from stapes.ops.calibrating import CalibratingBackend
from stapes.ops.select import make_backend
from tests.models.upstream import clip

INT8 = Precision(torch.float16, int8=True)


def test_a_real_decoder_passes_the_self_check_in_int8():
    family = open_family(ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct"))
    checkpoint = family.checkpoint()
    found = self_check.measure(family, checkpoint, build_model(family, checkpoint, make_backend(INT8)))
    assert found.int8 < self_check.TOLERANCE / 2


@pytest.mark.parametrize("name", ["qwen2-audio", "qwen3-asr", "fun-asr-ctc"])
def test_calibration_gives_the_same_bits_at_any_thread_count(saved, name, monkeypatch):
    monkeypatch.setenv("STAPES_CACHE_WEIGHTS", "0")

    def run(threads):
        with LLM(saved(name)[0], quantization="int8", threads=threads) as llm:
            heard = llm.transcribe(clip(2), fallback=False, max_completion_tokens=8)
            [said] = llm.generate("Hello", SamplingParams(temperature=0))
            return heard.segments[0].logprobs, said.outputs[0].cumulative_logprob

    threads = torch.get_num_threads()
    try:
        assert run(1) == run(3)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("sample", [None, torch.zeros(3, 128), torch.full((3, 128), torch.inf)])
def test_a_layer_without_a_usable_sample_is_balanced_by_its_weights_alone(sample):
    weights, x = LinearWeights(torch.randn(16, 128)), torch.randn(4, 128)
    ops = CalibratingBackend(make_backend(INT8))
    layer = ops.linear(lambda: weights)
    if sample is not None:
        layer(sample)
    ops.finish()
    assert torch.equal(layer(x), make_backend(INT8).linear(lambda: weights)(x))
