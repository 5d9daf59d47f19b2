"""How the server's child processes are started, and how they end with it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1


def start_child(
    module: str, arguments: Sequence[object], descriptors: Sequence[int], variables: Mapping[str, str] = {}
) -> subprocess.Popen[bytes]:
    """Call this on a thread that lasts as long as the child should."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=os.environ | variables,
        start_new_session=True,  # Ctrl-C is for the parent, which lets running requests finish.
    )


def end_with_parent() -> None:
    """The kernel's signal also reaches a child that is stopped or stuck. Others see their socket close."""
    # A service manager sends this to every process, and the parent needs its children to finish its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
