import asyncio
import json
from types import SimpleNamespace

import pytest

from stapes.cli.main import main
from tests.audio.media import tone
from tests.bench.mock import Mock, VirtualLoop
from tests.spoken import wav_bytes


@pytest.fixture
def mock(monkeypatch):
    def run(work):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(server.serve_during(work))

    def now():
        return asyncio.get_running_loop().time()

    server = Mock()
    monkeypatch.setattr("stapes.cli.bench.asyncio", SimpleNamespace(run=run))
    for module in ("client", "load", "realtime", "serve"):
        monkeypatch.setattr(f"stapes.bench.{module}.time", SimpleNamespace(perf_counter=now, monotonic=now))
    with server.listener:
        yield server


@pytest.fixture
def bench(mock, tmp_path, monkeypatch):
    """Runs the command on a clip of two seconds, and gives what it saved."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(wav_bytes(tone(2)))
    (tmp_path / "clips.jsonl").write_text('{"audio": "a.wav", "text": "The red fox ran."}')

    def run(flags="", status=0):
        usual = f"--port {mock.port} --dataset-path clips.jsonl --skip-tokenizer-init --num-prompts 4"
        words = f"bench serve {usual} --save-detailed --result-filename r.json {flags}".split()
        assert main(words) == status
        return json.loads((tmp_path / "r.json").read_text()) if (tmp_path / "r.json").exists() else None

    return run
