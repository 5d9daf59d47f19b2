"""How workers are sized, on a made-up list of nodes."""

import sys
from types import SimpleNamespace

import pytest

from stapes import StartupError
from stapes.cluster.workers import plan_workers
from stapes.config.engine_args import make_settings


@pytest.fixture
def plan(monkeypatch):
    def run(nodes, cpus=None, min_workers=1, may_grow=False, **settings):
        listed = [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in nodes]
        monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: listed))
        settings = make_settings(model="openai/whisper-tiny", **settings)
        spec = plan_workers(settings, cpus, min_workers, may_grow=may_grow)
        return spec.cpus, spec.gpus, spec.num_fitting, spec.target_concurrency

    return run


def test_a_worker_takes_the_smallest_machine_up_to_a_limit(plan):
    assert plan([(1, 0)]) == (1, 0, 1, 8)
    assert plan([(8, 0), (20, 0), (0, 0)]) == (8, 0, 3, 32)
    assert plan([(64, 0)]) == (16, 0, 4, 64)
    assert plan([(64, 0)], cpus=6) == (6, 0, 10, 24)


def test_a_worker_takes_its_gpus_share_of_the_cpus(plan):
    assert plan([(16, 4), (64, 0)]) == (4, 1, 4, 128)
    assert plan([(96, 4)], data_parallel_size=2) == (16, 2, 2, 256)
    assert plan([(16, 4)], quantization="int8") == (16, 0, 1, 64)


def test_too_little_room_is_an_error_unless_the_cluster_can_grow(plan, caplog):
    with pytest.raises(StartupError, match="no node of the cluster has 1 GPUs"):
        plan([(8, 0)], device="cuda")
    with pytest.raises(StartupError, match="room for 1 workers of 8 CPUs and 1 GPUs, and not for 2"):
        plan([(8, 1)], min_workers=2)
    assert plan([(8, 0)], min_workers=2, may_grow=True) == (8, 0, 1, 32)
    assert "room for 1 workers of 8 CPUs; the rest wait" in caplog.text
