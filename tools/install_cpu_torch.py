"""Install PyTorch's CPU build into the running interpreter's environment, unless there is an NVIDIA GPU.

On Linux, the PyTorch on PyPI brings gigabytes of CUDA libraries. The Makefile runs this script first, so that
pip later finds PyTorch installed. If the CPU build cannot be had, the script says so and still succeeds, and
pip takes the default build.
"""

import argparse
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"
NVIDIA_DEVICE = Path("/dev/nvidiactl")
# How long PyTorch's index may stay silent. A firewall that drops packets would otherwise cost minutes.
INDEX_TIMEOUT_SECONDS = 10


def locked_version() -> str:
    [version] = re.findall(r"^torch==(\S+)$", CONSTRAINTS.read_text(), re.MULTILINE)
    return version


def is_installed(version: str) -> bool:
    """Whether any build of this version is installed. One that the user chose, such as ROCm's, is kept."""
    try:
        return metadata.version("torch").partition("+")[0] == version
    except metadata.PackageNotFoundError:
        return False


def has_nvidia_gpu() -> bool:
    if NVIDIA_DEVICE.exists():
        return True
    # WSL has no such device. The program alone proves nothing, since images bring it to any machine.
    program = shutil.which("nvidia-smi")
    return program is not None and subprocess.run([program, "-L"], capture_output=True).returncode == 0


def pip_install(*arguments: str) -> bool:
    """Install one wheel and say whether that worked. Its dependencies come later, from the usual index."""
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:", *arguments]
    # A miss is expected here, and pip's error would look like a failed set-up.
    return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


def install_cpu_build(index: str) -> None:
    version = locked_version()
    if sys.platform != "linux" or is_installed(version) or has_nvidia_gpu():
        return
    wanted = f"torch=={version}+cpu"
    print(f"No NVIDIA GPU was found. Looking for {wanted}, which needs no CUDA libraries.", flush=True)
    if pip_install(wanted):  # From the sources that pip is configured with.
        return
    if pip_install(wanted, "--index-url", index, "--retries", "0", "--timeout", str(INDEX_TIMEOUT_SECONDS)):
        return
    print(
        f"{wanted} could not be installed from pip's own sources or from {index}. "
        "Going on with the default build, which downloads several gigabytes."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", help="the URL of PyTorch's CPU index, or of a mirror")
    install_cpu_build(parser.parse_args().index)
