"""`stapes collect-env`: the facts about this installation that a bug report needs."""

import argparse
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stapes.utils.native import chosen_kernels, native_kernels
from stapes.utils.resources import default_threads, memory_limit
from stapes.utils.version import __version__

_FEATURES = re.compile(r"avx|fma|f16c|amx|asimd|sve|i8mm|bf16")
_VARIABLES = re.compile(r"(STAPES|VLLM|OMP|GOMP|KMP|MKL|TORCH|CUDA|NCCL|RAY|HF_HUB)_|LD_PRELOAD$|TMPDIR$")
# Sought in values too, which may hold flags, headers or an address with a password.
_SECRETS = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|@", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags."""


def run(arguments: argparse.Namespace) -> int:
    facts: dict[str, Callable[[], object]] = {
        "Stapes": lambda: __version__,
        "Python": lambda: f"{platform.python_implementation()} {platform.python_version()}",
        "System": platform.platform,
        "CPU": lambda: _cpu_fact("model name") or platform.machine(),
        "CPU features": lambda: " ".join(filter(_FEATURES.match, _cpu_fact("flags|Features").split())),
        "Threads": lambda: f"{default_threads()} by default, of {os.cpu_count()} CPUs",
        "Memory": lambda: f"{memory_limit() / 1e9:.1f} GB",
        "Kernels that can run": lambda: ", ".join(native_kernels()) or "none: they are not installed",
        "Kernels in use": lambda: kernels.name if (kernels := chosen_kernels()) else "plain PyTorch",
        "PyTorch": _pytorch,
        "FFmpeg": _ffmpeg,
        "Packages": _packages,
        "Variables": _variables,
    }
    for name, find in facts.items():
        try:
            found = find()
        except Exception as error:  # A broken installation is when this is needed most.
            found = f"failed: {error!r}"
        print(f"{name + ':':<22}{found}")
    return 0


def _cpu_fact(name: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{name})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return ""


def _pytorch() -> str:
    import torch

    from stapes.ops.devices import has_matrix_units

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return (
        f"{torch.__version__}, dispatching to {torch.backends.cpu.get_cpu_capability()}; "
        f"oneDNN's int8 {'is' if has_matrix_units(torch.int8) else 'is not'} tried; "
        f"GPUs: {', '.join(gpus) or 'none'}"
    )


def _ffmpeg() -> str:
    import av

    return ", ".join(f"{name} {'.'.join(map(str, version))}" for name, version in av.library_versions.items())


def _packages() -> str:
    required = [line for line in metadata.requires("stapes") or () if "extra ==" not in line]
    versions = []
    for name in (
        *(re.split(r"[^\w-]", line)[0] for line in required),
        "resemblyzer",
        "datasets",
        "triton",
        "ray",
    ):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            versions.append(f"{name} (missing)")
    return ", ".join(versions)


def _variables() -> str:
    values = {name: os.environ[name] for name in sorted(filter(_VARIABLES.match, os.environ))}
    shown = (f"{n}={'(hidden)' if _SECRETS.search(n + value) else value}" for n, value in values.items())
    return " ".join(shown) or "none"
