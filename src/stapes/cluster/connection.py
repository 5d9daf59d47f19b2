"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from stapes.errors import StartupError, missing_extra
from stapes.resources import usable_cores

# Only descriptions of work and text pass through it.
_OBJECT_STORE_BYTES = 256 << 20


def require_ray() -> None:
    if find_spec("ray") is None or find_spec("pyarrow") is None:
        raise missing_extra("running on Ray", "ray")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    require_ray()
    if address := address or os.environ.get("RAY_ADDRESS"):
        import ray

        try:
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        except Exception as error:  # Ray raises many kinds.
            raise StartupError(f"the Ray cluster at {address} cannot be joined: {error}") from None
    else:
        with kept_private():
            import ray

            ray.init(
                "local",
                num_cpus=usable_cores(),
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.WARNING,
                log_to_driver=False,
            )
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def kept_private() -> Iterator[None]:
    """A Ray that is started within listens only on loopback, needs a key, and talks to nobody else."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, it holds on Linux too.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if os.environ.setdefault("RAY_AUTH_MODE", "token") == "token":
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Even with the dashboard and the statistics off, that process asks the clouds' metadata addresses where
    # it is running. Ray has no switch for it.
    with patch("ray._private.node.Node.start_api_server"):
        yield
