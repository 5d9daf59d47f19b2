"""Python counts True and False as numbers. No setting does."""

import pytest

from stapes import InvalidRequestError, SamplingParams, StartupError
from stapes.config.engine_args import make_settings

SAMPLING = "n temperature top_p top_k min_p repetition_penalty seed max_tokens min_tokens logprobs"
SETTINGS = """
    seed threads max_num_seqs max_model_len max_num_batched_tokens kv_cache_memory_bytes compilation_config
    tensor_parallel_size data_parallel_size pipeline_parallel_size gpu_memory_utilization
"""


@pytest.mark.parametrize(
    "given",
    [
        *({name: True} for name in SAMPLING.split()),
        {"stop_token_ids": [True]},
        {"logit_bias": {True: 1}},
        {"logit_bias": {1: True}},
    ],
    ids=str,
)
def test_in_sampling_parameters(given):
    with pytest.raises(InvalidRequestError, match=next(iter(given))):
        SamplingParams(**given)


@pytest.mark.parametrize(
    "given",
    [
        *({name: True} for name in SETTINGS.split()),
        {"limit_mm_per_prompt": '{"audio": true}'},
        {"compilation_config": '{"mode": false}'},
        {"compilation_config": '{"cudagraph_mode": false}'},
    ],
    ids=str,
)
def test_in_engine_settings(given):
    with pytest.raises(StartupError, match=next(iter(given))):
        make_settings(**given)
