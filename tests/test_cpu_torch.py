"""Which PyTorch `make` installs. The real pip runs, against folders of empty wheels."""

import os
import socket
import sys
import zipfile
from types import SimpleNamespace

import pytest

from tools import install_cpu_torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, PyPI's build has no CUDA")

VERSION = install_cpu_torch.locked_version()
CPU_BUILD = f"{VERSION}+cpu"


def make_index(folder, *versions):
    """An index of PyTorch wheels whose dependency it does not have."""
    (project := folder / "torch").mkdir(parents=True)
    for version in versions:
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: sympy\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(project / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files.items():
                wheel.writestr(f"torch-{version}.dist-info/{name}", text)
    links = "".join(f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in project.iterdir())
    (project / "index.html").write_text(f"<!DOCTYPE html>{links}")
    return folder.as_uri()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """No GPU and no PyTorch. pip knows one index, which has only the default build."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", make_index(tmp_path / "pypi", VERSION))
    monkeypatch.setenv("PIP_TARGET", str(target := tmp_path / "installed"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install_cpu_torch, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.setattr(install_cpu_torch.metadata, "version", lambda _: "1.0.0")

    def install(index):
        install_cpu_torch.install_cpu_build(index)
        return [found.stem.removeprefix("torch-") for found in target.glob("*.dist-info")]

    def add_nvidia_smi(status):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    cpu_index = make_index(tmp_path / "cpu", CPU_BUILD, "99.0.0+cpu")
    return SimpleNamespace(install=install, add_nvidia_smi=add_nvidia_smi, cpu_index=cpu_index)


@pytest.fixture
def silent_index():
    """A listener that never answers, as behind a firewall that drops packets."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", listener


def test_the_locked_version_comes_from_pytorchs_index(machine):
    machine.add_nvidia_smi(status=9)  # The driver's tools, without a GPU.
    assert machine.install(machine.cpu_index) == [CPU_BUILD]


def test_pips_own_sources_come_first(machine, silent_index, monkeypatch):
    url, listener = silent_index
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", machine.cpu_index)
    assert machine.install(url) == [CPU_BUILD]
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_an_index_that_does_not_answer_is_asked_once(machine, silent_index, monkeypatch, capsys):
    url, listener = silent_index
    monkeypatch.setenv("PIP_DEFAULT_TIMEOUT", "3600")
    monkeypatch.setattr(install_cpu_torch, "INDEX_TIMEOUT_SECONDS", 0.1)
    assert machine.install(url) == []
    assert "Going on with the default build" in capsys.readouterr().out
    listener.accept()[0].close()
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("reason", ["device", "nvidia-smi", "installed", "macOS"])
def test_the_choice_is_left_to_pip(machine, monkeypatch, reason):
    if reason == "device":
        install_cpu_torch.NVIDIA_DEVICE.touch()
    elif reason == "nvidia-smi":
        machine.add_nvidia_smi(status=0)
    elif reason == "installed":
        monkeypatch.setattr(install_cpu_torch.metadata, "version", lambda _: f"{VERSION}+rocm7.1")
    else:
        monkeypatch.setattr(install_cpu_torch, "sys", SimpleNamespace(platform="darwin"))
    assert machine.install(machine.cpu_index) == []
