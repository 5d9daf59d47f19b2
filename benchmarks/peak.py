"""What this machine can do at best, with every core at work."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Peak(NamedTuple):
    """Per second. A multiply and an add are two operations."""

    int8: float
    int16: float
    float32: float
    memory: float


def measure_peak(threads: int) -> Peak:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "peak", Path(__file__).with_suffix(".cpp")
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-std=c++17", "-O2", "-march=native", source, "-o", program], check=True)
        # The best of several, since a virtual machine's cores at times share a real one.
        rounds = [_run_together(program, threads) for _ in range(5)]
    return Peak(*map(max, zip(*rounds, strict=True)))


def _run_together(program: Path, copies: int) -> list[float]:
    running = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(copies)]
    rates = [map(float, process.communicate()[0].split()) for process in running]
    return [sum(each) for each in zip(*rates, strict=True)]
