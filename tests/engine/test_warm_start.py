import pytest

from stapes import LLM
from stapes.ops import cpu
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
    monkeypatch.delattr(cpu, "round_to_int8")
    assert uncached[0].logprobs
    assert run() == first == uncached
