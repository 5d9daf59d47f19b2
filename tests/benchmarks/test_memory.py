import subprocess
import sys

from benchmarks.memory import PeakMemory

HOLD_100_MB = "held = b'x' * 10**8; print(flush=True); input()"


def test_memory_of_a_child_process_is_included():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HOLD_100_MB!r}])"
    with subprocess.Popen(
        [sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        with PeakMemory(process.pid) as memory:
            process.stdout.readline()
        process.communicate(b"\n")
    assert 1e8 < memory.rss < 2e8
