"""Sizing the workers of a cluster, and opening the engine and decoders that each one runs."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from stapes.config.engine import EngineSettings
from stapes.config.server import ServerOptions
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import StartupError
from stapes.models.names import full_name
from stapes.models.registry import open_model
from stapes.server.state import ServerState, open_state
from stapes.utils.logs import log_to_stderr
from stapes.utils.resources import usable_cores

log = logging.getLogger(__name__)

# Beyond these, more workers use a machine better than more threads in each.
_MAX_CPUS, _MAX_CPUS_PER_GPU = 16, 8
# About how many short recordings at once keep a worker busy. Ray Serve adds workers beyond that, and a batch
# job sizes its groups by it.
_REQUESTS_PER_GPU_REPLICA, _REQUESTS_PER_CPU, _MIN_REQUESTS = 128, 4, 8


class _Node(NamedTuple):
    cpus: int
    gpus: int

    def default_worker_cpus(self, gpus: int) -> int:
        """The CPUs for a worker with so many GPUs: their share of this node, or without GPUs all of it."""
        if gpus:
            return min(self.cpus // self.gpus, _MAX_CPUS_PER_GPU) * gpus
        return min(self.cpus, _MAX_CPUS)

    def capacity(self, cpus: int, gpus: int) -> int:
        """How many workers of this size fit."""
        if gpus:
            return min(self.cpus // cpus, self.gpus // gpus)
        return self.cpus // cpus


@dataclass(frozen=True)
class WorkerSpec:
    """What each worker runs, and the resources that it asks Ray for."""

    settings: EngineSettings
    cpus: int
    gpus: int
    num_fitting: int  # how many such workers the cluster has room for now

    @property
    def target_concurrency(self) -> int:
        if self.gpus:
            return _REQUESTS_PER_GPU_REPLICA * self.settings.data_parallel_size
        return max(_REQUESTS_PER_CPU * self.cpus, _MIN_REQUESTS)


def check_settings(settings: EngineSettings) -> None:
    """Refuse settings that cannot work on Ray, before the time is spent to start it."""
    if settings.device not in ("auto", "cpu", "cuda"):
        raise StartupError(
            f"Ray hands out the devices, so device must be auto, cpu or cuda, not {settings.device}"
        )
    if settings.cores:
        raise StartupError(
            "Ray hands out the cores; unset VLLM_CPU_OMP_THREADS_BIND and give --cpus-per-worker"
        )
    open_model(settings)


def plan_workers(
    settings: EngineSettings, cpus: int | None, min_workers: int, *, may_grow: bool
) -> WorkerSpec:
    """Size a worker for the cluster's nodes. By default it takes a machine, or its GPUs' share of one.

    If fewer than `min_workers` fit, that is an error, unless the cluster `may_grow`.
    """
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [_Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]
    prefers_gpu = settings.device == "auto" and settings.quantization != "int8"
    uses_gpus = settings.device == "cuda" or (prefers_gpu and any(node.gpus for node in nodes))
    gpus = settings.processes if uses_gpus else 0
    nodes = [node for node in nodes if node.cpus and node.gpus >= gpus]
    if cpus is None:
        if not nodes:
            needed = f"{gpus} GPUs" if gpus else "CPUs"
            raise StartupError(
                f"no node of the cluster has {needed}; if it starts such nodes on demand, give "
                "--cpus-per-worker"
            )
        cpus = max(min(node.default_worker_cpus(gpus) for node in nodes), 1)
    num_fitting = sum(node.capacity(cpus, gpus) for node in nodes)
    if num_fitting < min_workers:
        size = f"{cpus} CPUs and {gpus} GPUs" if gpus else f"{cpus} CPUs"
        if not may_grow:
            raise StartupError(
                f"this machine has room for {num_fitting} workers of {size}, and not for {min_workers}"
            )
        log.warning(
            "The cluster has room for %d workers of %s; the rest wait for it to grow", num_fitting, size
        )
    # Paths are made absolute, as workers have other working folders. No cores are bound, as a worker's
    # machine may be shared.
    worker_settings = replace(
        open_model(settings)[0],  # Every worker reads the commit that is read here.
        model=full_name(settings.model),
        download_dir=settings.download_dir and os.path.abspath(settings.download_dir),
        device="cuda" if gpus else "cpu",
        cores=(),
    )
    return WorkerSpec(worker_settings, cpus, gpus, num_fitting)


@asynccontextmanager
async def open_worker(spec: WorkerSpec, options: ServerOptions) -> AsyncIterator[ServerState]:
    """Start the same engine and decoder processes as the server, so that no recording can crash a worker."""
    log_to_stderr(logging.INFO)
    threads = max(min(spec.cpus, usable_cores()) // spec.settings.processes, 1)
    settings = replace(spec.settings, threads=spec.settings.threads or threads)
    settings, family = open_model(settings)
    engine = AsyncEngine(settings, options.limits.step_timeout)
    async with open_state(engine, family, settings, options) as state:
        await engine.start()
        yield state
