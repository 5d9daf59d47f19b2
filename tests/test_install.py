"""The package as users get it: installed outside the checkout, with and without a compiler."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.shared_speech import manifest
from tests.spoken import DOOR, words

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]


def install_and_transcribe(folder, requirement, **environment):
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / "bin"
    environment = {name: value for name, value in (os.environ | environment).items() if name != "PYTHONPATH"}
    subprocess.run(
        [programs / "pip", "install", "--no-cache-dir", "--no-deps", requirement], env=environment, check=True
    )
    # Dependencies are borrowed. A path added in this way does not bring the editable Stapes with it.
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    clip = next(iter(manifest("librispeech/clips32.jsonl")), {"audio": DOOR.path, "text": DOOR.text})
    command = [programs / "stapes", "transcribe", clip["audio"], "--model", "openai/whisper-base"]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert words(run.stdout) == words(clip["text"]), run.stderr
    return run.stderr


def test_from_a_wheel_built_from_the_source_archive(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    assert "cpu back end with" in install_and_transcribe(tmp_path, next(tmp_path.glob("*.whl")))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_from_a_git_url(tmp_path):
    assert "cpu back end with" in install_and_transcribe(tmp_path, f"git+{ROOT.as_uri()}")


def test_without_a_compiler(tmp_path):
    log = install_and_transcribe(tmp_path, ROOT, CXX="no-such-compiler")
    assert "reference back end, float32" in log
    assert "The native kernels are not installed" in log
