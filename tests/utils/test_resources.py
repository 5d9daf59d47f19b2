import os

import pytest

from stapes.utils.resources import available_memory, default_threads, memory_limit, share_of_cpus


@pytest.fixture
def host(tmp_path, monkeypatch):
    """32 cores with two threads each, and whatever control group files a test adds."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def with_files(files):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}"
            for n in range(64)
        }
        for name, content in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        return tmp_path

    return with_files


V2 = {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/app/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 32),
        (V2, 32),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 32),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
    ],
)
def test_threads_follow_the_quota(host, files, threads):
    assert default_threads(host(files)) == threads


def test_threads_follow_affinity_and_the_variable_wins(host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    assert default_threads(host({})) == 6
    monkeypatch.setenv("OMP_NUM_THREADS", "9")
    assert default_threads(host({})) == 9


def test_memory_follows_the_limit(host):
    assert memory_limit(host(V2 | {"sys/fs/cgroup/pod/memory.max": "1000000"})) == 1000000


def test_ranks_get_whole_cores_of_one_memory_node(host):
    root = host({f"sys/devices/system/cpu/cpu{n}/node{n % 2}": "" for n in range(64)})
    assert [share_of_cpus(rank, 2, root) for rank in range(2)] == [(*range(0, 64, 2),), (*range(1, 64, 2),)]
    assert [len(share_of_cpus(0, count, root)) for count in (3, 32, 64, 65)] == [20, 2, 1, 0]


def test_available_memory_is_the_least_of_the_machines_and_the_groups(host):
    machine = {"proc/meminfo": "MemFree:  10 kB\nMemAvailable:    900 kB"}
    assert available_memory(host(V2 | machine)) == 900 << 10
    group = {"max": "5000", "current": "4000", "stat": "active_file 700\ninactive_file 300"}
    assert available_memory(host({f"sys/fs/cgroup/pod/memory.{k}": v for k, v in group.items()})) == 1300
