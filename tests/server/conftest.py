"""The servers that these tests share. Those in processes belong to the group of tests named "server"."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from stapes.speech.transcription.transcriber import Transcriber
from tests.server.faults import faulty_serving
from tests.server.realtime_client import dial  # noqa: F401 (a fixture)
from tests.server.running import MODEL


@pytest.fixture
def server(tiny_server, caplog):
    """The shared whisper-tiny server. Its log holds only this test's lines, and no traceback at the end."""
    caplog.set_level(logging.INFO, "stapes")  # Another test's command may have set its own level.
    tiny_server.log.write_text("")
    yield tiny_server
    assert "Traceback" not in tiny_server.log.read_text()


@pytest.fixture(scope="session")
def whisper_process(tmp_path_factory):
    """whisper-tiny, with fault hooks and the default timeouts, since its steps are long on a slow CPU."""
    flags = ["--quantization", "int8", "--enable-log-requests"]
    variables = {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    with faulty_serving(tmp_path_factory.mktemp("whisper"), MODEL, *flags, variables=variables) as server:
        yield server


@pytest.fixture(scope="session")
def qwen_process(saved, tmp_path_factory):
    """A random Qwen3-ASR with fault hooks and few file descriptors. Its quick steps allow short timeouts."""
    flags = ["--quantization", "int8", "--step-timeout", "2", "--stall-timeout", "2"]
    wrapper = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh"]
    folder = tmp_path_factory.mktemp("qwen")
    with faulty_serving(folder, saved("qwen3-asr")[0], *flags, wrapper=wrapper) as server:
        yield server


@pytest.fixture
def start(server, tmp_path):
    """Servers over one data folder."""
    return lambda *flags, port=0: server.with_flags("--data-dir", tmp_path, *flags, port=port)


@pytest.fixture
def jobs(start):
    with start() as server:
        yield server


@pytest.fixture
def stuck(monkeypatch):
    """While `after` is set, windows from that one on never end. `decoded` lists those that began."""
    state, run_window = SimpleNamespace(after=0, decoded=[]), Transcriber.run_window

    async def run(self, task, emit=None):
        while state.after is not None and task.index >= state.after:
            await asyncio.sleep(0.01)
        state.decoded.append(task.index)
        return await run_window(self, task, emit)

    monkeypatch.setattr(Transcriber, "run_window", run)
    return state
