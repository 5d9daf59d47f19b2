"""Which device, cores and ranks one of the engine's processes has."""

import os
from dataclasses import dataclass

import torch

from stapes.config.engine import EngineSettings
from stapes.errors import StartupError
from stapes.ops.devices import CPU, claim_device
from stapes.ops.group import SINGLE_RANK, Group
from stapes.utils.resources import default_threads, share_of_cpus, usable_cores

# Beside a GPU, PyTorch's threads only fill small tensors.
_HELPER_THREADS = 2


@dataclass(frozen=True)
class Placement:
    device: torch.device
    group: Group  # the tensor-parallel ranks
    threads: int

    def share_cores(self, engines: int) -> None:
        """Use one engine's share of the threads. With more threads than cores, all would wait at each sum."""
        torch.set_num_threads(max(self.threads // engines, 1))


def claim_placement(settings: EngineSettings, rendezvous_file: str = "") -> Placement:
    """Claim this process's device and cores, and join the other ranks through `rendezvous_file`.

    Call it on the thread that will run the model.
    """
    index, count = settings.replica * settings.tensor_parallel_size + settings.rank, settings.processes
    wants_int8 = settings.quantization == "int8"
    device = claim_device(
        "cpu" if wants_int8 and settings.device == "auto" else settings.device, index, count
    )
    if wants_int8 and device != CPU:
        raise StartupError("int8 runs only on a CPU; leave out --quantization, or use --device cpu")

    if settings.cores:
        cores = settings.cores[index]
        threads = len(cores)
    else:
        is_shared = count > 1 and device == CPU
        cores = share_of_cpus(index, count) if is_shared and settings.cores is None else ()
        threads = min(default_threads(), max(usable_cores() // count, 1)) if is_shared else default_threads()
    if cores:
        os.sched_setaffinity(0, cores)  # Of this thread, and so of those that it starts.
    threads = settings.threads or (threads if device == CPU else min(threads, _HELPER_THREADS))
    torch.set_num_threads(threads)
    if settings.tensor_parallel_size == 1:
        return Placement(device, SINGLE_RANK, threads)
    return Placement(
        device, Group.join(settings.rank, settings.tensor_parallel_size, rendezvous_file, device), threads
    )
