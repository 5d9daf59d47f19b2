"""Prompts that begin alike share pages, and nothing else does."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes import LLM, SamplingParams
from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.messages import GenerateRequest
from stapes.models.prompt import Audio, Embeddings, Tokens
from tests.engine.scripted import MAX_LENGTH, ScriptedModel, Spec, drain, next_token
from tests.models.upstream import clip

SPEC = Spec(cross_attention=False)


def make_engine(model, pages=50, idle=50):
    return DecoderStepper(SPEC, model, Limits(pages, 8, 40, 10**6, idle), MAX_LENGTH)


def expected(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[-count:]


@pytest.mark.parametrize(
    ("length", "idle", "reused"), [(64, 50, 0), (65, 50, 64), (150, 50, 128), (150, 1, 64), (150, 0, 0)]
)
def test_a_later_prompt_computes_only_what_is_not_kept(length, idle, reused):
    engine = make_engine(model := ScriptedModel(), idle=idle)
    for id in (1, 2):
        model.steps.clear()
        engine.add(GenerateRequest([Tokens(tuple(range(length)))], 3, id=id))
        assert drain(engine) == {id: expected(range(length), 3)}
    assert model.steps[0][0].start == reused


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=3), st.integers(1, 60), st.integers(0, 9)),
        min_size=1,
    ),
    st.sampled_from([4, 7, 50]),
)
def test_sharing_eviction_and_preemption_change_no_token(arrivals, pages):
    engine, results, wanted = make_engine(ScriptedModel(), pages, idle=3), {}, {}
    for id, (blocks, tail, wait) in enumerate(arrivals):
        tokens = [token for block in blocks for token in [block] * 40] + [2] * tail
        engine.add(GenerateRequest([Tokens(tuple(tokens))], 15, tokens_per_report=99, id=id))
        wanted[id] = expected(tokens, 15)
        for _ in range(wait):
            results |= {report.id: list(report.tokens) for report in engine.step()}
    assert drain(engine, results) == wanted
    assert engine.scheduler.free_pages == pages


def test_keys_cover_audio_embeddings_and_their_places():
    one, two = bytes(4 * 64), bytes(4 * 63) + b"\0\0\0\1"
    prompts = [
        [Tokens((1,)), Audio(one)],
        [Tokens((1,)), Audio(two)],
        [Audio(one), Tokens((1,))],
        [Tokens((1,)), Audio(one[:128]), Audio(one[128:])],
        [Tokens((1,)), Embeddings(one * 16, 16)],
        [Tokens((1,)), Embeddings(two * 16, 16)],
    ]
    keys = [Sequence(GenerateRequest([*parts, Tokens((2,))], 1), SPEC).page_keys for parts in prompts * 2]
    assert all(len(own) == 1 for own in keys)
    assert len({own[0] for own in keys}) == len(prompts)


def test_in_int8_a_cached_prefix_gives_the_same_bits(saved):
    params = SamplingParams(temperature=0, ignore_eos=True, logprobs=3)
    audio = {"audio": [clip(9), clip(4)]}
    prompts = [{"prompt": f"a<|AUDIO|>b<|AUDIO|>{end}", "multi_modal_data": audio} for end in "xyy"]
    prompts.append(
        {"prompt": "a<|AUDIO|>b<|AUDIO|>y", "multi_modal_data": {"audio": [clip(9), clip(4)[::-1]]}}
    )

    def run(some):
        with LLM(saved("qwen2-audio")[0], quantization="int8") as llm:
            return [llm.generate(prompt, replace(params))[0].outputs for prompt in some]

    in_turn = run(prompts)
    assert in_turn[1:] == [*run(prompts[1:2]) * 2, *run(prompts[3:])]
    assert in_turn[2] != in_turn[3]


def test_the_pages_of_a_failed_request_are_not_shared():
    class Faulty(ScriptedModel):
        def run(self, step):
            outcomes = super().run(step)
            if step[0].sequence.request.id == 1 and step[0].needs_token:
                self.pool = dict.fromkeys(self.pool, 0)
                raise FloatingPointError
            return outcomes

    engine = make_engine(Faulty())
    for id in (1, 2):
        engine.add(GenerateRequest([Tokens(tuple(range(150)))], 3, id=id))
        results = drain(engine)
    assert results == {2: expected(range(150), 3)}
