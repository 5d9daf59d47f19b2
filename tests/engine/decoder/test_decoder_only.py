"""Prompts of tokens, audio and embeddings, on a model that has no cross-attention."""

import pytest
import torch
import torch.nn.functional as F

from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.messages import GenerateRequest
from stapes.models.model import Encoded
from stapes.models.prompt import Audio, Embeddings, Tokens
from stapes.ops.backend import Precision
from stapes.ops.cache import CacheShape, PagedCache
from stapes.ops.select import make_backend
from tests.engine.scripted import Spec, drain

GENERATOR = torch.Generator().manual_seed(0)
TABLE, POSITIONS, OUTPUT, SAMPLES = (
    torch.randn(rows, 16, generator=GENERATOR) for rows in (1000, 200, 1000, 70)
)


class OneLayer:
    cache_shape = CacheShape(1, 1, 16)

    def __init__(self):
        self.ops = make_backend(Precision())

    def embed(self, tokens):
        return TABLE[tokens]

    def encode(self, clips):
        samples = torch.cat([torch.tensor(clip.samples) for clip in clips])
        return Encoded(samples[:, None] * TABLE[0], torch.zeros(len(samples)))

    def forward(self, batch, cache):
        x = batch.inputs + POSITIONS[batch.positions]
        self.ops.write_cache(x / 8, x, batch.slots, cache, 0)
        return self.ops.paged_attention(x, batch.self_attn_keys, cache, 0)[batch.scored_rows] @ OUTPUT.T


def plain_greedy(rows, count):
    tokens = []
    for _ in range(count):
        x = (torch.cat([rows, TABLE[tokens]]) + POSITIONS[: len(rows) + len(tokens)])[None]
        tokens.append(int((F.scaled_dot_product_attention(x[:, -1:], x / 8, x) @ OUTPUT.T).argmax()))
    return tokens


@pytest.mark.parametrize(("tokens_per_step", "pages"), [(512, 20), (7, 20), (50, 4)])
def test_mixed_prompts_match_a_plain_loop(tokens_per_step, pages):
    first, second = SAMPLES[:30, 0].contiguous(), SAMPLES[30:, 1].contiguous()
    embeddings = Embeddings(SAMPLES.numpy().tobytes(), 16)
    prompts = [
        ([embeddings], [SAMPLES]),
        (
            [
                Tokens((5,)),
                Audio(first.numpy().tobytes()),
                embeddings,
                Audio(second.numpy().tobytes()),
                Tokens((7,)),
            ],
            [TABLE[[5]], first[:, None] * TABLE[0], SAMPLES, second[:, None] * TABLE[0], TABLE[[7]]],
        ),
        ([Audio(second.numpy().tobytes())], [second[:, None] * TABLE[0]]),
    ]
    runner = ModelRunner(OneLayer(), PagedCache(OneLayer.cache_shape, pages, torch.float32))
    engine = DecoderStepper(Spec(cross_attention=False), runner, Limits(pages, 8, tokens_per_step, 1000), 200)
    for id, (parts, _) in enumerate(prompts):
        engine.add(GenerateRequest(parts, 30, id=id))
    assert drain(engine) == {id: plain_greedy(torch.cat(rows), 30) for id, (_, rows) in enumerate(prompts)}
