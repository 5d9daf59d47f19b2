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
    """Run `python -m module` with the given file descriptors and extra environment variables.

    Call this on a thread that lives as long as the child should: `end_with_parent` ties the child to that
    thread.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=os.environ | variables,
        # Ctrl-C is for the parent, which lets running requests finish. In a session of its own, Linux would
        # not compare the child's priority with the other children's.
        process_group=0,
    )


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is stopped or stuck.

    On other systems, a child ends when it sees its socket close.
    """
    # A service manager sends SIGTERM to every process, but the parent needs its children until its requests
    # have finished.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
