"""How the tests are spread over pytest-xdist's workers, and the models that they share."""

import gc
import os
from contextlib import ExitStack, suppress
from functools import cache

import pytest
from hypothesis import settings

# As the engine sets it. Here PyTorch is imported before any engine starts.
os.environ.setdefault("GOMP_SPINCOUNT", "4000")
# These tests expect the CPU's numerics. benchmarks/gpu checks a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
# No test asks ModelScope. `private_cache` holds the voice model, as if it had been fetched.
os.environ["MODELSCOPE_ENDPOINT"] = "file:///no-hub"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Groups whose names begin like this are handed out first, in this order, so that no worker is left alone with
# a long one at the end. `pytest --durations=0` shows what belongs here.
LONGEST_GROUPS = (
    "server",
    "tests/server/",
    "tests/parallel/",
    "tests/gpu/",
    "tests/models/",
    "tests/engine/startup/",
    "tests/speech/",
    "tests/cluster/",
)
ALL_CPUS = pytest.StashKey[set[int]]()


def pytest_configure(config):
    config.addinivalue_line("markers", "all_cores: may use the other workers' cores too")
    if not config.pluginmanager.has_plugin("xdist"):
        config.addinivalue_line("markers", "xdist_group: tests that pytest-xdist would keep on one worker")
    config.option.loadscopereorder = False  # xdist would start with the groups that have the most tests.
    if hasattr(config, "workerinput"):
        keep_to_own_cores(config)


def keep_to_own_cores(config):
    """Give this worker, and the processes that it starts, one compute thread and a share of the cores.

    Threads that wait for each other are slow on shared cores, and a busy neighbour would set off timeouts.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    if not hasattr(os, "sched_setaffinity"):
        return
    config.stash[ALL_CPUS] = os.sched_getaffinity(0)
    cpus = sorted(config.stash[ALL_CPUS])
    shares = min(config.workerinput["workercount"], len(cpus))
    index = int(config.workerinput["workerid"].removeprefix("gw")) % shares
    os.sched_setaffinity(0, cpus[index::shares])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Lend all cores to a test that is marked `all_cores`, and to the fixtures that it sets up."""
    if ALL_CPUS not in item.config.stash or not item.get_closest_marker("all_cores"):
        return (yield)
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, item.config.stash[ALL_CPUS])
    del os.environ["OMP_NUM_THREADS"]
    try:
        return (yield)
    finally:
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Make each file a group, unless its tests name another, and put the longest groups first.

    pytest-xdist reads the marks after this hook has run.
    """
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))

    def rank(item):
        [group] = item.get_closest_marker("xdist_group").args
        places = (place for place, start in enumerate(LONGEST_GROUPS) if group.startswith(start))
        # Tests choose a group of their own in order to share something costly.
        return next(places, len(LONGEST_GROUPS) if group.startswith("tests/") else 1)

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through all of PyTorch's and transformers' objects.


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """One cache of weights and self-checks for the whole run, apart from the user's own."""
    from stapes.config.engine import DEFAULT_SPEAKER_MODEL
    from tests.spoken import CAMPPLUS

    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent
    (folder / "stapes-cache").mkdir(exist_ok=True)
    if CAMPPLUS.exists():
        cached = folder / "stapes-cache" / "modelscope" / DEFAULT_SPEAKER_MODEL
        cached.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Another worker came first.
            cached.symlink_to(CAMPPLUS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAPES_CACHE", str(folder / "stapes-cache"))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a name in `random_llms.SAVERS` to its folder and its upstream model, each made once."""

    @cache
    def save(name):
        from tests.random_llms import SAVERS

        folder = tmp_path_factory.mktemp(name)
        return folder, SAVERS[name](folder)

    return save


@pytest.fixture(scope="session")
def shared_llm(saved):
    """Like `LLM(model, **settings)`, but each worker loads it only once, so do not close or change it.

    `model` is a hub name, a folder, or a name in `random_llms.SAVERS`.
    """
    from stapes import LLM

    loaded = {}

    def load(model, **settings):
        source = str(model) if "/" in str(model) else str(saved(model)[0])
        key = source, repr(sorted(settings.items()))
        if key not in loaded:
            loaded[key] = stack.enter_context(LLM(source, **settings))
        return loaded[key]

    with ExitStack() as stack:
        yield load


@pytest.fixture(scope="session")
def tiny(shared_llm):
    """whisper-tiny with default settings."""
    return shared_llm("openai/whisper-tiny")


@pytest.fixture(scope="session")
def base(shared_llm):
    """whisper-base with default settings."""
    return shared_llm("openai/whisper-base")


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    """`stapes serve openai/whisper-tiny`, on a thread of this process and a free port of loopback."""
    from tests.server.running import MODEL, serving_in_process

    with serving_in_process(tmp_path_factory.mktemp("server"), MODEL) as server:
        yield server
