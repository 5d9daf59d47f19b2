"""What the processor is and how much of it a benchmark may use."""

import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

# The flags that decide which kernels an engine can pick, x86 first and then Arm.
NOTABLE_FLAGS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve"),
)
_AVX2_ONLY = {
    "STAPES_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


@dataclass(frozen=True)
class Machine:
    cpu: str
    instruction_sets: tuple[str, ...]
    cores: tuple[int, ...]  # ids of the logical cores that every engine inherits
    memory_bytes: int

    @property
    def has_bf16(self) -> bool:
        return any(flag.endswith("bf16") for flag in self.instruction_sets)

    @property
    def has_amx(self) -> bool:
        return "amx_bf16" in self.instruction_sets


def describe_machine() -> Machine:
    info = _read_cpuinfo()
    cpu = info.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in info:
        # Virtual machines often give only a brand; family and model still tell the generation.
        cpu += f" (family {info['cpu family']}, model {info.get('model')})"
    flags = (info.get("flags") or info.get("Features", "")).split()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return Machine(
        cpu=cpu,
        instruction_sets=tuple(flag for flag in NOTABLE_FLAGS if flag in flags),
        cores=tuple(sorted(cores)),
        memory_bytes=psutil.virtual_memory().total,
    )


def held_to_avx2(machine: Machine) -> Machine:
    """Every engine that this process starts from now on uses no later instructions."""
    os.environ.update(_AVX2_ONLY)
    return replace(machine, instruction_sets=("avx2",))


def _read_cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
