import sys

import pytest

from benchmarks.engines.environment import PeerEnvironment
from benchmarks.engines.replicas import divide_cores
from benchmarks.errors import EngineError
from benchmarks.machine import Machine


@pytest.mark.parametrize(
    ("clients", "cores", "expected"), [(1, 8, (1, 8)), (32, 2, (2, 1)), (32, 48, (24, 2)), (3, 4, (2, 2))]
)
def test_replicas_use_every_core(clients, cores, expected):
    assert divide_cores(clients, Machine("cpu", (), tuple(range(cores)), 0)) == expected


def test_an_install_repeats_only_when_unfinished_or_changed(tmp_path, monkeypatch):
    environment = PeerEnvironment("peer", root=tmp_path)
    environment.folder.mkdir()
    commands = []
    monkeypatch.setattr(environment, "run", commands.append)

    def fail():
        raise EngineError("disk full")

    with pytest.raises(EngineError):
        environment.install(["peer==1"], finish=fail)
    for package in ("peer==1", "peer==1", "peer==2"):
        environment.install([package])
    installed = [command[-1] for command in commands if command[-1].startswith("peer==")]
    assert installed == ["peer==1", "peer==1", "peer==2"]


def test_a_failed_step_is_reported_with_its_last_line(tmp_path):
    with pytest.raises(EngineError, match="status 1: no wheel"):
        PeerEnvironment("peer", root=tmp_path).run([sys.executable, "-c", "raise SystemExit('no wheel')"])
