"""Every private name and undocumented behaviour of Ray that Stapes uses.

tests/cluster/test_ray_compat.py fails when a release changes one. Importing this module does not import Ray,
which reads its environment variables when it is first imported.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_OUR_ERROR = re.compile(r"^stapes\.errors\.\w+: (.*)", re.MULTILINE)


def listen_on_loopback() -> None:
    """Have a Ray that this process imports later listen only on loopback.

    Despite its name, the variable holds on Linux too.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@contextmanager
def without_api_server() -> Iterator[None]:
    """Within, a new Ray head node does not start its API server.

    Even with the dashboard and the usage statistics off, that process asks the cloud providers' metadata
    addresses where it is running, and Ray has no switch for it. If Ray no longer has the method, this raises
    AttributeError, so that Ray is never started without the override.
    """
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda *args, **kwargs: None
    try:
        yield
    finally:
        Node.start_api_server = original


def log_folder(context: Any) -> str:
    """Where a local Ray writes its logs, given the context that `ray.init` returned."""
    return f"{context.address_info['session_dir']}/logs"


def stapes_error_in(report: str) -> str | None:
    """The message of the last Stapes error in Ray's report of a failure, which holds tracebacks as text."""
    messages = _OUR_ERROR.findall(report)
    return messages[-1] if messages else None
