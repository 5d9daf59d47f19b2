import json
import shutil

import pytest

from stapes import LLM, SamplingParams
from stapes.models.files import ModelFiles
from stapes.ops.cpu import backend
from tests.models.upstream import clip


@pytest.mark.parametrize("name", ["whisper", "qwen2-audio", "qwen3-asr", "fun-asr-ctc"])
def test_a_second_start_rounds_nothing_and_gives_the_same_bits(saved, name, tmp_path, monkeypatch):
    def run():
        model = "openai/whisper-tiny" if name == "whisper" else saved(name)[0]
        with LLM(model, quantization="int8") as llm:
            return llm.transcribe(clip(2), vad_filter=False, fallback=False, max_completion_tokens=8).segments

    monkeypatch.setenv("STAPES_CACHE", str(tmp_path))
    monkeypatch.setenv("STAPES_CACHE_WEIGHTS", "0")
    uncached = run()
    monkeypatch.delenv("STAPES_CACHE_WEIGHTS")
    first = run()
    monkeypatch.delattr(backend, "round_to_int8")
    assert uncached[0].logprobs
    assert run() == first == uncached


def test_layers_calibrated_under_another_config_are_not_used(tmp_path, monkeypatch):
    def run(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3} | changes))
        with LLM(tmp_path, quantization="int8") as llm:
            return llm.generate("Hello", SamplingParams(temperature=0))[0].outputs[0].cumulative_logprob

    files = ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = files.read_json("config.json")
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(files.require(name))
    monkeypatch.setenv("STAPES_CACHE", str(tmp_path / "cache"))
    other, cached = run(rope_theta=100), run()
    shutil.rmtree(tmp_path / "cache")
    assert run() == cached != other
