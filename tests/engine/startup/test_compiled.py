"""torch.compile, on the CPU."""

import numpy as np
import pytest
import torch

from stapes import LLM, SamplingParams, StartupError
from stapes.config.engine_args import make_settings
from tests.spoken import long_speech

OPTIONS = {"inductor_compile_config": {"benchmark_combo_kernel": False}}


def test_a_35_s_clip_gives_what_it_does_uncompiled_and_compiles_nothing_more(saved, tmp_path):
    prompt = {"prompt": "<|AUDIO|>", "multi_modal_data": {"audio": (long_speech(3)[: 35 * 16000], 16000)}}
    params, answers = SamplingParams(temperature=0, max_tokens=12, logprobs=0), []
    settings = {
        "dtype": "float32",
        "compilation_config": OPTIONS,
        "profiler_config": {"torch_profiler_dir": str(tmp_path)},
    }
    for eager in (True, False):
        with LLM(saved("qwen2-audio")[0], enforce_eager=eager, **settings) as llm:
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            llm.start_profile(str(eager))
            answers.append(llm.generate(prompt, params)[0])
            llm.stop_profile()
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
        [summary] = tmp_path.glob(f"{eager}_*.txt")
        assert ("Torch-Compiled Region" in summary.read_text()) != eager
    plain, compiled = (answer.outputs[0] for answer in answers)
    assert compiled.token_ids == plain.token_ids
    np.testing.assert_allclose(compiled.cumulative_logprob, plain.cumulative_logprob, atol=1e-3)


@pytest.mark.parametrize(
    ("given", "inductor", "graphs"),
    [
        ("3", {}, True),
        ('{"level": 0, "inductor_compile_config": {}}', None, True),
        ('{"cudagraph_mode": "NONE"}', None, False),
    ],
)
def test_vllms_spellings(given, inductor, graphs):
    found = make_settings(compilation_config=given).compilation_config
    assert (found.inductor, found.graphs) == (inductor, graphs)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"max_autotun": True}, "did you mean max_autotune"), ({"max_autotune": "x"}, "bool")],
)
def test_a_wrong_option_is_named(saved, options, complaint):
    with pytest.raises(StartupError, match=complaint):
        LLM(saved("llama")[0], dtype="float32", compilation_config={"inductor_compile_config": options})
