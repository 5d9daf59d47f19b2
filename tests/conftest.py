import os
from functools import cache

import pytest
from hypothesis import settings

# As the engine sets it. Here PyTorch is imported before any engine starts.
os.environ.setdefault("GOMP_SPINCOUNT", "4000")
# These tests expect the CPU's numerics. benchmarks/gpu checks a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAPES_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def tiny():
    """whisper-tiny with default settings."""
    from stapes import LLM

    with LLM("openai/whisper-tiny") as llm:
        yield llm


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a name in `random_llms.SAVERS` to its folder and its upstream model, each made once."""
    from tests.random_llms import SAVERS

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, SAVERS[name](folder)

    return save
