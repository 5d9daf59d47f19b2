"""A draft changes how many steps a request takes, and nothing else."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.config.engine_args import make_settings
from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.engine.startup.loader import load_engine
from stapes.models.prompt import Audio, Choice, Tokens
from tests.engine.scripted import ScriptedModel, drain, expected_tokens, make_engine, request
from tests.spoken import RIVER


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(1, 130), st.integers(1, 150), st.integers(0, 150), st.integers(0, 99)),
        max_size=6,
    ),
    st.integers(6, 16),
    st.sampled_from([3, 64, 512]),
)
def test_any_draft_in_any_traffic_gives_the_same_tokens(cases, pages, tokens):
    engine, wanted = make_engine(model := ScriptedModel(), pages, tokens=tokens), {}
    for id, (prompt, output, right, wrong) in enumerate(cases):
        wanted[id] = expected_tokens(plain := request(id, prompt, output))
        engine.add(replace(plain, draft=(*wanted[id][:right], *[7] * wrong)))
    assert drain(engine) == wanted
    assert engine.scheduler.free_pages == pages
    assert all(sum(item.rows for item in step) <= tokens for step in model.steps)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1, seed=3, repetition_penalty=1.3)])
@pytest.mark.parametrize("name", ["whisper", "qwen3-asr"])
def test_a_right_draft_takes_one_step_and_leaves_every_bit_as_it_was(saved, name, sampling):
    model = "openai/whisper-tiny" if name == "whisper" else str(saved(name)[0])
    engine, _ = load_engine(make_settings(model=model, quantization="int8", enable_prefix_caching=False))
    opening = [Tokens((50258,)), Choice((50259, 50261)), Tokens((50359, 50363))] if name == "whisper" else []
    plain = GenerateRequest(
        [Audio(RIVER.pcm(480000), True), *opening], 20, sampling, timed=True, tokens_per_report=99
    )

    def run(draft):
        engine.add(replace(plain, draft=tuple(draft)))
        reports, steps = [], -len(opening[:1])
        while engine.busy:
            reports += engine.step()
            steps += 1
        return reports[-1], steps

    wanted, steps = run([])
    assert steps == 20
    assert run(wanted.tokens) == (wanted, 1)
    wrong = (wanted.tokens[8] + 1) % engine.spec.vocab_size
    assert run([*wanted.tokens[:8], wrong, *wanted.tokens[9:]]) == (wanted, 12)
