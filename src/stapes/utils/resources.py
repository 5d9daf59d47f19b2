"""The cores, memory and disk that this process may really use, inside a container too."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

_ROOT = Path("/")
# A core's second hardware thread adds little, so it counts only on a machine with fewer cores than this.
_MIN_THREADS = 4
# Temporary files up to this size may always be written.
_SMALL_FILE_BYTES = 32 << 20
# Larger ones must leave this much free, or this share of a small disk.
_DISK_RESERVE_BYTES, _DISK_RESERVE_SHARE = 1 << 30, 0.1


def default_threads(root: Path = _ROOT) -> int:
    """OMP_NUM_THREADS if it is set, or else the usable cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else usable_cores(root)


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores that affinity and quota allow."""
    cores = _cores(root)
    threads = max(len(cores), min(sum(map(len, cores)), _MIN_THREADS))
    for group in _control_groups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            threads = min(threads, max(1, int(quota) // int(period)))
    return threads


def share_of_cpus(index: int, count: int, root: Path = _ROOT) -> tuple[int, ...]:
    """The CPUs of part `index` of `count` equal parts, each within one NUMA node as far as possible.

    The result is empty if there are too few CPUs, or if this system cannot bind a process to them.
    """
    if not hasattr(os, "sched_setaffinity"):
        return ()
    cores = _cores(root)
    if len(cores) < count:
        cores = [[cpu] for core in cores for cpu in core]
    first = index * len(cores) // count
    return tuple(sorted(cpu for core in cores[first : first + len(cores) // count] for cpu in core))


def _cores(root: Path) -> list[list[int]]:
    """The usable CPUs of each physical core, ordered by NUMA node."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((entry.name for entry in folder.glob("node*")), "")
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: (len(key[0]), key[0]))]


def memory_limit(root: Path = _ROOT) -> int:
    """The bytes that this process may use: the least of physical memory, rlimits and cgroup limits."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    rlimits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limits += [limit for limit in rlimits if limit != resource.RLIM_INFINITY]
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    return min(limits)


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that could still be taken without swapping, on the machine and within its cgroup limits."""
    system = re.search(r"MemAvailable: +(\d+) kB", _read(root / "proc/meminfo"))
    amounts = [int(system[1]) << 10 if system else memory_limit(root)]
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            droppable = re.findall(r"inactive_file (\d+)", _read(group / "memory.stat"))
            amounts.append(int(limit) - int(used) + max(map(int, droppable), default=0))
    return min(amounts)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in either version of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def check_disk(file: IO[bytes], size: int) -> None:
    """Raise OSError if a large temporary file leaves too little room for other requests' small ones."""
    if size > _SMALL_FILE_BYTES:
        disk = os.fstatvfs(file.fileno())
        reserve = min(_DISK_RESERVE_BYTES, _DISK_RESERVE_SHARE * disk.f_blocks * disk.f_frsize)
        if disk.f_bavail * disk.f_frsize < reserve:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
