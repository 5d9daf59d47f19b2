"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

from stapes.cluster.ray_compat import log_folder, without_api_server
from stapes.errors import StartupError, missing_extra
from stapes.utils.resources import usable_cores

log = logging.getLogger(__name__)

# Only descriptions of work and text pass through it.
_OBJECT_STORE_BYTES = 256 << 20


def require_ray() -> None:
    if find_spec("ray") is None or find_spec("pyarrow") is None:
        raise missing_extra("running on Ray", "ray")


def cluster_address(given: str | None) -> str | None:
    """None for a Ray of our own."""
    return given or os.environ.get("RAY_ADDRESS") or None


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Within, SIGTERM interrupts as Ctrl-C does."""
    require_ray()
    quiet = {"logging_level": logging.WARNING, "log_to_driver": False}
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(kept_private())
        import ray

        try:
            if address is None:
                stack.callback(_end_own_ray)
                with _undisturbed():
                    context = ray.init(
                        "local", num_cpus=usable_cores(), object_store_memory=_OBJECT_STORE_BYTES, **quiet
                    )
                    log.info("Ray's logs are in %s", log_folder(context))
            else:
                stack.callback(ray.shutdown)
                ray.init(address, **quiet)
        except Exception as error:  # Ray raises many kinds.
            what = f"the Ray cluster at {address} cannot be joined" if address else "Ray cannot start"
            raise StartupError(f"{what}: {error}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield


def _end_own_ray() -> None:
    """Some of its agents outlive a shutdown that comes early."""
    import psutil
    import ray

    with _undisturbed():
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """An interrupt waits until the end, or it would leave half a Ray behind."""
    caught: list[int] = []
    usual = {n: signal.signal(n, lambda n, _: caught.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt


@contextmanager
def kept_private() -> Iterator[None]:
    """A Ray that is started within listens only on loopback, needs a key, and talks to nobody else."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, it holds on Linux too.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if os.environ.setdefault("RAY_AUTH_MODE", "token") == "token":
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with without_api_server():
        yield
