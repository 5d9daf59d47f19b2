"""Requests that between them take every path of the runner and the sampler, for any small random model."""

from dataclasses import replace

import numpy as np

from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.models.prompt import Audio, Choice, Embeddings, TokenProbe, Tokens
from tests.spoken import DOOR, RIVER

FAMILIES = ["whisper", "llama3", "qwen2-audio", "qwen3-asr", "fun-asr-ctc"]


def mixed_requests(spec):
    long, short = [], []
    if spec.window_samples:
        long, short = [Audio(RIVER.pcm(21000), fold=True)], [Audio(DOOR.pcm(6000), fold=True)]
    first, second = (GenerateRequest([*audio, Tokens((7, 8, 9))], 12, timed=True) for audio in (long, short))
    rows = np.random.default_rng(0).normal(size=(3, spec.hidden_size)).astype(np.float32)
    embedded = [] if spec.cross_attention else [Embeddings(rows.tobytes(), spec.hidden_size)]
    penalties = Sampling(repetition_penalty=1.5, frequency_penalty=0.3)
    requests = [
        replace(first, suppressed=(1, 2, 3), suppressed_first=(4,), top_logprobs=2, draft=(5, 6)),
        replace(
            second, prompt=[*short, *embedded, Tokens((7,)), TokenProbe(9), Choice((10, 11))], max_tokens=9
        ),
        replace(
            second, prompt=[*short, Tokens(tuple(range(20, 80)))], max_tokens=10, allowed=tuple(range(40))
        ),
        replace(second, sampling=Sampling(temperature=0.8, top_k=20, top_p=0.9, min_p=0.01, seed=3)),
        replace(second, sampling=penalties, logit_bias=((9, 2.0),), banned_phrases=((9,),), max_tokens=3),
        replace(second, beams=2, max_tokens=3),
    ]
    return [replace(request, tokens_per_report=99) for request in requests]


def assert_alike(found, wanted, tolerance=1e-3):
    assert [(r.tokens, r.finish_reason, r.spans) for r in found] == [
        (r.tokens, r.finish_reason, r.spans) for r in wanted
    ]
    for own, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own.logprobs, other.logprobs, atol=tolerance)
        np.testing.assert_allclose(own.top_logprobs, other.top_logprobs, atol=tolerance)
