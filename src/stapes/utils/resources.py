"""The cores, memory and disk that this process may really use, inside a container too."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

_ROOT = Path("/")
_SMALL_FILE_BYTES, _DISK_RESERVE_BYTES = 1 << 25, 1 << 30


def default_threads(root: Path = _ROOT) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else usable_cores(root)


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores that affinity and quota allow."""
    cores = _cores(root)
    # A core's second thread adds little, except on a machine so small that every bit counts.
    threads = max(len(cores), min(sum(map(len, cores)), 4))
    for group in _control_groups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota, period = (
            quota or _read(group / "cpu.cfs_quota_us"),
            period or _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdecimal() and period.isdecimal():
            threads = min(threads, max(1, int(quota) // int(period)))
    return threads


def share_of_cpus(index: int, count: int, root: Path = _ROOT) -> tuple[int, ...]:
    """One of `count` even parts, each within one socket as far as may be. Empty if there are too few."""
    cores = _cores(root)
    if len(cores) < count:
        cores = [[cpu] for core in cores for cpu in core]
    each = len(cores) // count * hasattr(os, "sched_setaffinity")
    first = index * len(cores) // count
    return tuple(sorted(cpu for core in cores[first : first + each] for cpu in core))


def _cores(root: Path) -> list[list[int]]:
    """The CPUs of each physical core that we may use, memory node by memory node."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((entry.name for entry in folder.glob("node*")), "")
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: (len(key[0]), key[0]))]


def memory_limit(root: Path = _ROOT) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limits += [limit for limit in own if limit != resource.RLIM_INFINITY]
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    return min(limits)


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
    """A large temporary file must leave some room for the small ones of other requests."""
    if size > _SMALL_FILE_BYTES:
        disk = os.fstatvfs(file.fileno())
        if disk.f_bavail * disk.f_frsize < min(_DISK_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 10):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
