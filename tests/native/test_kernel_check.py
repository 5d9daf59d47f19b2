"""Instruction sets that this machine lacks, under emulation, and those it has, under sanitisers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stapes.utils.native import native_kernels

pytestmark = pytest.mark.slow

ARM = ["aarch64-linux-gnu-g++", "qemu-aarch64"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}; see docs/development.md")


def build(folder, *definitions):
    configure = ["cmake", "-S", Path(__file__).parent, "-B", folder, *(f"-D{d}" for d in definitions)]
    subprocess.run(configure, check=True)
    subprocess.run(["cmake", "--build", folder, "-j2"], check=True)
    return folder / "kernel_check"


def passing_sets(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.split()[::2]


@needs("cmake", *ARM)
def test_arm_with_and_without_dot_products(tmp_path):
    cross = ["CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", f"CMAKE_CXX_COMPILER={ARM[0]}"]
    program = build(tmp_path, *cross, "CMAKE_BUILD_TYPE=Release")
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    assert passing_sets(*emulator, "neoverse-n1", program) == ["neon", "portable"]
    assert passing_sets(*emulator, "cortex-a53", program) == ["portable"]


@on_x86
@needs("cmake", "qemu-x86_64")
def test_older_x86_runs_only_what_it_has(tmp_path):
    program = build(tmp_path, "CMAKE_BUILD_TYPE=Release")
    assert passing_sets("qemu-x86_64", "-cpu", "Nehalem", program) == ["portable"]
    assert passing_sets("qemu-x86_64", "-cpu", "Haswell", program) == ["avx2", "portable"]


@on_x86
@needs("cmake")
def test_avx512_on_emulated_intrinsics(tmp_path):
    program = build(tmp_path, "EMULATE_AVX512=ON", "CMAKE_CXX_FLAGS=-fsanitize=address")
    assert passing_sets(program) == ["avx512"]


@needs("cmake")
def test_under_sanitisers(tmp_path):
    program = build(tmp_path, "CMAKE_CXX_FLAGS=-Og -fsanitize=address,undefined -fno-sanitize-recover=all")
    assert passing_sets(program) == list(native_kernels())


@needs("cmake", "g++")
def test_the_extensions_own_tests_under_address_sanitizer(tmp_path):
    """These also cover the checks on entry, and arrays that PyTorch has allocated."""
    root, flags = Path(__file__).parents[2], "-Ccmake.define.CMAKE_CXX_FLAGS=-fsanitize=address"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, flags, root]
    subprocess.run(install, check=True, env=os.environ | {"CXX": "g++"})
    [extension] = tmp_path.glob("stapes/_native*.so")
    assert b"__asan_report" in extension.read_bytes()
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    code = (
        "import importlib.util as u, sys, pytest\n"
        "sys.modules['stapes._native'] = m = u.module_from_spec(s := u.spec_from_file_location("
        "'stapes._native', sys.argv[1]))\n"
        "s.loader.exec_module(m)\n"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/ops', 'tests/audio/test_vad.py']))"
    )
    sanitised = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-c", code, extension], cwd=root, env=sanitised, check=True)
