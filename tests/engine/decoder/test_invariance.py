"""In int8, a request's output has the same bits whatever happens around it."""

import pytest
import torch

from stapes import LLM
from stapes.config.engine_args import make_settings
from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.engine.startup.loader import load_engine
from stapes.models.prompt import Audio, Choice, Tokens
from tests.shared_speech import manifest, needs_speech
from tests.spoken import DOOR, KEYS, RIVER, TRAIN


def run(clips, **settings):
    threads = torch.get_num_threads()
    engine, _ = load_engine(make_settings(model="openai/whisper-tiny", **settings))
    results = {id: [] for id in range(len(clips))}
    for id, clip in enumerate(clips):
        prompt = [
            Audio(clip.pcm(480000), fold=True, pauses=((4000, 9000),)),
            Tokens((50258,)),
            Choice((50259, 50261)),
            Tokens((50359, 50363)),
        ]
        engine.add(GenerateRequest(prompt, 200, Sampling(temperature=id % 2, seed=id), id=id))
    while engine.busy:
        for report in engine.step():
            results[report.id] += zip(report.tokens, report.logprobs, strict=True)
    torch.set_num_threads(threads)
    return results, engine.scheduler.preemptions


def test_batch_threads_and_recomputation_change_nothing(monkeypatch):
    monkeypatch.setenv("STAPES_CACHE_WEIGHTS", "0")  # Rounding the weights must not depend on threads either.
    clips = [RIVER, DOOR, KEYS, TRAIN]
    alone, _ = run(clips, max_num_seqs=1, threads=1)
    assert run(clips, threads=2) == (alone, 0)
    crowded, preemptions = run(clips, threads=3, kv_cache_memory_bytes=36 * 208896)
    assert crowded == alone
    assert preemptions > 0


@needs_speech
@pytest.mark.parametrize(("size", "count"), [("base", 6), pytest.param("small", 16, marks=pytest.mark.slow)])
def test_real_clips_give_the_same_tokens_alone_and_in_any_batch(size, count):
    paths = [row["audio"] for row in manifest("librispeech/other.jsonl")[::10][:count]]
    with LLM(f"openai/whisper-{size}") as llm:
        alone = [llm.transcribe(path) for path in paths]
        assert llm.transcribe(paths) == alone
        assert llm.transcribe(paths[::-2]) == alone[::-2]
