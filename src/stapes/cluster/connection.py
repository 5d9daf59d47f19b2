"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

from stapes.cluster.ray_compat import listen_on_loopback, log_folder, without_api_server
from stapes.errors import StartupError, missing_extra
from stapes.utils.resources import usable_cores

log = logging.getLogger(__name__)

# Only task descriptions and text pass through Ray's object store, so it can be small.
_OBJECT_STORE_BYTES = 256 << 20


def require_ray() -> None:
    """Raise an error that says what to install, if Ray or PyArrow is missing."""
    if find_spec("ray") is None or find_spec("pyarrow") is None:
        raise missing_extra("running on Ray", "ray")


def cluster_address(given: str | None) -> str | None:
    """The address of the cluster to join, or None to start Ray on this machine."""
    return given or os.environ.get("RAY_ADDRESS") or None


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start a local Ray. Within, SIGTERM interrupts as Ctrl-C does."""
    require_ray()
    quiet = {"logging_level": logging.WARNING, "log_to_driver": False}
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(private_ray())
        import ray

        try:
            if address is None:
                stack.callback(_stop_local_ray)
                with _deferring_interrupts():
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


def _stop_local_ray() -> None:
    """Shut Ray down and kill what it leaves: some of its agents outlive an early shutdown."""
    import psutil
    import ray

    with _deferring_interrupts():
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the block ends, so that they cannot leave Ray half started."""
    caught: list[int] = []
    previous = {
        number: signal.signal(number, lambda received, _: caught.append(received))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt


@contextmanager
def private_ray() -> Iterator[None]:
    """A Ray that is started within listens only on loopback, needs a token, and contacts no other host."""
    listen_on_loopback()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if os.environ.setdefault("RAY_AUTH_MODE", "token") == "token":
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with without_api_server():
        yield
