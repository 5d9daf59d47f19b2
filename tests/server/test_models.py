"""Several models on one server. The default's engine is a thread, and the others' are processes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from stapes.engine.startup.placement import Placement
from stapes.errors import StartupError
from stapes.ops.devices import CPU
from stapes.ops.group import SINGLE_RANK
from stapes.server import registry
from tests.server.realtime_client import joined, pcm
from tests.server.running import MODEL, post, serving_in_process, wait_for
from tests.spoken import DOOR, samples_of

pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def extras(saved):
    return [str(saved(name)[0]) for name in ("parakeet-tdt", "parakeet-ctc")]


@pytest.fixture(scope="module")
def server(extras, tmp_path_factory):
    flags = "--quantization", "int8", "--extra-models", *extras
    with serving_in_process(tmp_path_factory.mktemp("models"), MODEL, *flags) as server:
        yield server


def loaded(server):
    return [model.max_model_len is not None for model in server.models.list()]


def text(server, model):
    return post(server, model=model).raise_for_status().json()["text"]


def engines():
    return {child for child in psutil.Process().children() if "stapes.engine.worker" in child.cmdline()}


def test_models_load_on_first_use_answer_alike_in_a_crowd_and_crash_alone(server, extras, dial):
    assert ([model.id for model in server.models.list()], loaded(server)) == (
        [MODEL, *extras],
        [True, False, False],
    )
    assert post(server, model="openai/whisper-base").status_code == 404
    others, names = engines(), ["whisper-1", extras[0]]
    alone = [text(server, name) for name in names]
    assert (alone[0], loaded(server)) == (DOOR.text, [True, True, False])
    assert alone[1] != DOOR.text
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(lambda name: text(server, name), names * 6)) == alone * 6

    session = dial(server)
    for name, is_whisper in (extras[0], False), ("tiny", True):
        session.update(transcription={"model": name})
        session.speak(pcm(samples_of(DOOR)))
        assert ("door" in joined(session.commit())) == is_whisper
    job = post(server, None, "jobs", model=extras[0]).json()["id"]
    assert wait_for(lambda: server.http.get(f"/v1/audio/jobs/{job}/result").json().get("text")) == alone[1]

    [engine] = engines() - others
    engine.kill()
    assert (text(server, names[0]), server.http.get("/health").status_code) == (alone[0], 200)
    assert text(server, names[1]) == alone[1]


def test_an_idle_model_gives_way_when_memory_is_short_and_a_busy_one_does_not(
    server, extras, dial, monkeypatch
):
    session = dial(server, f"/v1/realtime?model={extras[0]}")
    monkeypatch.setattr(registry, "available_memory", lambda: 500 << 20)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_ROOM_TIMEOUT_SECONDS", 0.05)
        assert "no room" in post(server, model=extras[1]).json()["error"]["message"]
    session.socket.close()
    assert text(server, extras[1])
    assert loaded(server) == [True, False, True]
    monkeypatch.setattr(registry, "available_memory", lambda: 0)
    wait_for(lambda: loaded(server) == [True, False, False])


@pytest.mark.parametrize(("name", "complaint"), [("./absent", "not a folder"), ("tiny", "served already")])
def test_a_wrong_name_stops_the_start(tmp_path, name, complaint):
    with (
        pytest.raises(StartupError, match=complaint),
        serving_in_process(tmp_path, MODEL, "--extra-models", name),
    ):
        pass


def test_busy_engines_divide_the_threads():
    told = []

    def entry(busy):
        engine = SimpleNamespace(busy=busy, share_cores=told.append)
        return SimpleNamespace(engine=engine)

    registry.ModelRegistry._share_cores([entry(True), entry(False), entry(True)])
    before = torch.get_num_threads()
    Placement(CPU, SINGLE_RANK, 5).share_cores(told[0])
    threads = torch.get_num_threads()
    torch.set_num_threads(before)
    assert (told, threads) == ([2, 2], 2)
