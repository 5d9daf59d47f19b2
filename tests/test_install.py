"""The package as users get it: installed outside the checkout, with and without a compiler."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from stapes import __version__
from tests.server.running import serving
from tests.shared_speech import manifest
from tests.spoken import DOOR, words

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
PAGE = "src/stapes/server/page"
CLIP = next(iter(manifest("librispeech/clips32.jsonl")), {"audio": DOOR.path, "text": DOOR.text})

BOTH_APIS = """
import asyncio, sys
import stapes
from stapes.faster_whisper import WhisperModel, decode_audio

assert stapes.__file__.startswith(sys.prefix), stapes.__file__
with stapes.LLM("tiny") as llm:
    print(llm.transcribe("clips/door.wav").text)
    print(*(segment.text for segment in llm.transcribe_segments("clips/door.wav")))
    print(asyncio.run(llm.transcribe_async("clips/door.wav")).text)
print(*(segment.text for segment in WhisperModel("tiny").transcribe(decode_audio("clips/door.wav"))[0]))
"""


class Installation:
    """A new environment with Stapes in it, and a folder to work in."""

    def __init__(self, folder, requirement, **variables):
        self.folder, self.programs = folder, folder / "env" / "bin"
        self.variables = {
            name: value for name, value in (os.environ | variables).items() if name != "PYTHONPATH"
        }
        venv.create(folder / "env", with_pip=True)
        self.run("pip", "install", "--no-cache-dir", "--no-deps", requirement)
        # Dependencies are borrowed. A path added in this way does not bring the editable Stapes with it.
        (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(
            sysconfig.get_path("purelib")
        )
        (folder / "clips").mkdir()
        shutil.copy(DOOR.path, folder / "clips/door.wav")
        (folder / "clips/door.txt").write_text(DOOR.text)

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        run = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run

    def stapes(self, line):
        return self.run("stapes", *line.split()).stdout

    def transcribe(self):
        """Return the log."""
        run = self.run("stapes", "transcribe", CLIP["audio"], "--model", "openai/whisper-base")
        assert words(run.stdout) == words(CLIP["text"]), run.stderr
        return run.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Its `page` has the files of the page, as they are in what was installed from."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":  # It is built from the source archive, so that must be whole too.
        source = ROOT
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
        requirement = next(folder.glob("*.whl"))
    else:
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        subprocess.run(["git", "clone", "--quiet", ROOT, source := folder / "clone"], check=True)
        requirement = f"git+{source.as_uri()}"
    files = filter(Path.is_file, (source / PAGE).rglob("*"))
    page = {str(path.relative_to(source / PAGE)): path.read_bytes() for path in files}
    installation = Installation(folder, requirement)
    installation.page = page
    return installation


@pytest.fixture(scope="module")
def server(installed):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(installed.folder)
        patch.delenv("PYTHONPATH", raising=False)
        patch.setattr(sys, "executable", str(installed.programs / "python"))
        with serving(installed.folder, "tiny", "--data-dir", "data") as running:
            patch.undo()
            yield running


def test_the_kernels_are_installed(installed):
    assert "cpu back end with" in installed.transcribe()


def test_the_commands_without_a_server(installed):
    installed.stapes("transcribe clips --model tiny --format verbose_json -o saved")
    assert f"\n{DOOR.text}\n" in installed.stapes("render saved/door.json --format srt")
    installed.stapes("batch clips --model tiny -o rows.jsonl")
    assert json.loads((installed.folder / "rows.jsonl").read_text())["text"] == DOOR.text
    assert __version__ in installed.stapes("collect-env")


def test_both_python_apis(installed):
    lines = installed.run("python", "-c", BOTH_APIS).stdout.splitlines()
    assert [line.strip() for line in lines] == [DOOR.text] * 4


def test_the_server_and_its_benchmark(installed, server):
    report = installed.stapes(
        f"bench serve --base-url {server.http.base_url} --dataset-path clips --num-prompts 2"
    )
    assert re.search(r"(?s)Failed requests: +0\b.*WER \(%\): +0\.00", report), report


def test_every_file_of_the_page_is_served(installed, server):
    assert "index.html" in installed.page
    routes = {name: "/" if name == "index.html" else f"/page/{name}" for name in installed.page}
    assert [
        name for name, route in routes.items() if server.http.get(route).content != installed.page[name]
    ] == []


def test_without_a_compiler(tmp_path):
    log = Installation(tmp_path, ROOT, CXX="no-such-compiler").transcribe()
    assert "reference back end, float32" in log
    assert "The native kernels are not installed" in log
