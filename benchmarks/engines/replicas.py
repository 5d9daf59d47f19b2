"""Sharing the cores between copies of an engine that transcribes one clip at a time."""

from benchmarks.machine import Machine


def divide_cores(clients: int, machine: Machine) -> tuple[int, int]:
    """Replicas and threads for each: as many replicas as have work and leave no core unused.

    Separate clips need no synchronisation, so they use cores better than threads within one clip.
    """
    cores = len(machine.cores)
    replicas = max(count for count in range(1, min(clients, cores) + 1) if cores % count == 0)
    return replicas, cores // replicas
