"""What each worker on a cluster takes of it, and the service that it runs."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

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
_MOST_CPUS, _MOST_CPUS_PER_GPU = 16, 8


@dataclass(frozen=True)
class WorkerSpec:
    settings: EngineSettings
    cpus: int
    gpus: int
    fitting: int  # how many such workers the cluster has room for now

    @property
    def busy_at(self) -> int:
        """About how many short recordings at once keep a worker busy."""
        return 128 * self.settings.data_parallel_size if self.gpus else 4 * max(self.cpus, 2)


def check_settings(settings: EngineSettings) -> None:
    """For mistakes that need not wait for Ray."""
    if settings.device not in ("auto", "cpu", "cuda"):
        raise StartupError(
            f"Ray hands out the devices, so device must be auto, cpu or cuda, not {settings.device}"
        )
    if settings.cores:
        raise StartupError(
            "Ray hands out the cores; unset VLLM_CPU_OMP_THREADS_BIND and give --cpus-per-worker"
        )
    open_model(settings)


def plan_workers(settings: EngineSettings, cpus: int | None, fewest: int, *, may_grow: bool) -> WorkerSpec:
    """By default a worker takes a machine, or a GPU's share of one."""
    import ray

    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [(int(offer.get("CPU", 0)), int(offer.get("GPU", 0))) for offer in offers]
    prefers_gpu = settings.device == "auto" and settings.quantization != "int8" and any(g for _, g in nodes)
    gpus = settings.processes * (prefers_gpu or settings.device == "cuda")
    nodes = [(c, g) for c, g in nodes if c and g >= gpus]
    if cpus is None:
        if not nodes:
            raise StartupError(
                f"no node of the cluster has {f'{gpus} GPUs' if gpus else 'CPUs'}; if it starts such nodes "
                "on demand, give --cpus-per-worker"
            )
        shares = (min(c // g, _MOST_CPUS_PER_GPU) * gpus if gpus else min(c, _MOST_CPUS) for c, g in nodes)
        cpus = max(min(shares), 1)
    fitting = sum(min(c // cpus, g // gpus if gpus else c) for c, g in nodes)
    if fitting < fewest:
        size = f"{cpus} CPUs" + f" and {gpus} GPUs" * bool(gpus)
        if not may_grow:
            raise StartupError(f"this machine has room for {fitting} workers of {size}, and not for {fewest}")
        log.warning("The cluster has room for %d workers of %s; the rest wait for it to grow", fitting, size)
    # Workers have other working folders, and nothing is bound, since their machine may be shared.
    own = replace(
        open_model(settings)[0],  # Every worker reads the commit that is read here.
        model=full_name(settings.model),
        download_dir=settings.download_dir and os.path.abspath(settings.download_dir),
        device="cuda" if gpus else "cpu",
        cores=(),
    )
    return WorkerSpec(own, cpus, gpus, fitting)


@asynccontextmanager
async def running_service(spec: WorkerSpec, options: ServerOptions) -> AsyncIterator[ServerState]:
    """The server's own processes, so that no recording can take a worker down."""
    log_to_stderr(logging.INFO)
    share = max(min(spec.cpus, usable_cores()) // spec.settings.processes, 1)
    settings = replace(spec.settings, threads=spec.settings.threads or share)
    settings, family = open_model(settings)
    engine = AsyncEngine(settings, options.limits.step_timeout)
    async with open_state(engine, family, settings, options) as state:
        await engine.start()
        yield state
