import os
import secrets
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest


@pytest.fixture(autouse=True)
def no_outside_cluster(monkeypatch):
    """Keep the tests away from a cluster that the developer's own shell points at."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def cluster(request):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket's name.
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": folder}
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        with psutil.Popen(
            [sys.executable, "-m", "tests.cluster.two_nodes"],
            cwd=request.config.rootpath,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:

            def engines():
                found = []
                for child in process.children(recursive=True):
                    try:
                        if "stapes.engine.worker" in child.cmdline():
                            found.append(child)
                    except psutil.Error:
                        continue
                return found

            yield SimpleNamespace(
                address=process.stdout.readline().strip(), variables=variables, engines=engines
            )
