"""Faults strike one request in a running batch. Its neighbours' text and the pool must not show it."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.server.injected.sitecustomize import FAULTS
from tests.server.running import faulty_serving, post, raw_post, wait_for
from tests.server.test_processes import all_ended
from tests.spoken import KEYS, RIVER, TRAIN, long_speech, wav_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stops and inspects processes")

SEED_OF = {fault: str(seed) for seed, fault in FAULTS.items()}
FIELDS = {"language": "en", "fallback": "false", "max_completion_tokens": "40"}
CLIPS = [clip.path.read_bytes() for clip in (RIVER, KEYS, TRAIN)]


@pytest.fixture(scope="module", params=["whisper", "qwen3-asr"])
def server(request, saved, tmp_path_factory):
    model = "openai/whisper-tiny" if request.param == "whisper" else saved(request.param)[0]
    flags = ["--quantization", "int8", "--step-timeout", "2", "--stall-timeout", "3"]
    with faulty_serving(tmp_path_factory.mktemp("faults"), model, *flags) as running:
        running.wanted = [post(running, clip, **FIELDS).json()["text"] for clip in CLIPS]
        assert all(running.wanted)
        yield running


def streamed_text(reply):
    frames = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    text = "".join(frame.get("delta", "") for frame in frames)
    assert frames[-1].get("text") == text, frames[-1]
    return text


def among_neighbours(server, act, *, joins=True):
    """What `act` gives. If it `joins` the batch, it is admitted first."""
    (server.folder / "gate").write_text(str(len(CLIPS) + 1))
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(
            act if joins else partial(post, server, CLIPS[2], **FIELDS, seed=SEED_OF["pause"])
        )
        wait_for(lambda: server.held()[0] == 1)
        plain, *streams = (
            pool.submit(post, server, clip, **FIELDS, stream=str(index > 0))
            for index, clip in enumerate(CLIPS)
        )
        if not joins:
            wait_for((server.folder / "struck-pause").exists)
        result = first.result() if joins else act()
        assert [plain.result().json()["text"], *(streamed_text(s.result()) for s in streams)] == server.wanted
        assert joins or first.result().json()["text"] == server.wanted[2]
    for struck in server.folder.glob("struck-*"):
        struck.unlink()
    wait_for(lambda: server.held() == (0, 0))
    assert post(server, CLIPS[2], **FIELDS).json()["text"] == server.wanted[2]
    assert server.http.get("/health").status_code == 200
    return result


def deaths(server):
    return server.log.read_text().count("The engine died")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("exception", "injected"), ("nan", "not finite"), ("allocation", "allocate memory")],
)
def test_a_fault_in_a_step_fails_only_its_request(server, fault, complaint):
    engine = server.engine()
    reply = among_neighbours(server, lambda: post(server, CLIPS[2], **FIELDS, seed=SEED_OF[fault]))
    assert reply.status_code == 500
    assert complaint in reply.json()["error"]["message"]
    assert server.engine() == engine


@pytest.mark.parametrize(
    ("fault", "cause", "clip"), [("segfault", "signal 11", 0), ("hang", "hung for 2 s", 1)]
)
def test_a_request_that_keeps_killing_the_engine_is_singled_out(server, fault, cause, clip):
    def send():
        return post(server, CLIPS[clip], **FIELDS | {"max_completion_tokens": "39"}, seed=SEED_OF[fault])

    before = deaths(server)
    reply = among_neighbours(server, send)
    assert reply.status_code == 400
    assert "died on it 3 times" in reply.text
    assert cause in reply.text
    assert "a short while ago" in send().text
    assert deaths(server) == before + 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_engine_that_is_killed_or_stopped_costs_no_request(server, number):
    engine = server.engine()
    among_neighbours(server, lambda: engine.send_signal(number), joins=False)
    assert not engine.is_running()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(b"segfault", "crashed"), (b"hang", "--stall-timeout"), (b"allocate", "limit of")],
)
def test_a_fault_in_the_audio_decoder_costs_only_its_request(server, fault, complaint):
    reply = among_neighbours(server, lambda: post(server, fault), joins=False)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    assert complaint in reply.text


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_disconnect_frees_every_window(server, stream):
    def leave():
        audio, fields = wav_bytes(long_speech(40)), {**FIELDS, "seed": SEED_OF["pause"], "stream": stream}
        with raw_post(server, "/v1/audio/transcriptions", files={"file": audio}, data=fields):
            wait_for(lambda: server.held()[0] > len(CLIPS) + 1)

    descriptors = server.process.num_fds()
    among_neighbours(server, leave, joins=False)
    assert not [file for file in server.process.open_files() if "deleted" in file.path]
    wait_for(lambda: server.process.num_fds() <= descriptors)


@pytest.mark.slow
def test_an_engine_that_cannot_start_gives_503_until_it_can(tmp_path):
    with faulty_serving(tmp_path, "openai/whisper-tiny") as server:
        (tmp_path / "no-start").touch()
        server.engine().kill()
        reply = post(server)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "2")
        assert "exited with status 3" in reply.text
        (tmp_path / "no-start").unlink()
        wait_for(lambda: server.http.get("/health").is_success)
        assert post(server).is_success

        children = server.process.children()
        for child in children:
            child.suspend()
        server.process.kill()
        assert wait_for(lambda: all_ended(children))


def test_sigterm_waits_only_so_long_and_then_says_so(tmp_path):
    with (
        faulty_serving(tmp_path, "openai/whisper-tiny", "--shutdown-timeout", "1") as server,
        ThreadPoolExecutor() as pool,
    ):
        (tmp_path / "gate").write_text("99")
        replies = [pool.submit(post, server, stream=stream) for stream in ("false", "true")]
        wait_for(lambda: server.held()[0] == 2)
        server.process.terminate()
        assert [reply.result().status_code for reply in replies] == [503, 200]
        assert all("--shutdown-timeout" in reply.result().text for reply in replies)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
