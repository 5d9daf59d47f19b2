"""Faults strike one request in a running batch. Its neighbours' text and the pool must not show it."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from websockets.exceptions import ConnectionClosed

from tests.server.faults import CLIPS, FIELDS, SEED_OF, faulty_serving, streamed_text
from tests.server.realtime_client import pcm
from tests.server.running import all_ended, post, raw_post, wait_for
from tests.spoken import RIVER, long_speech, samples_of, wav_bytes

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="stops and inspects processes"),
    pytest.mark.xdist_group("server"),
]
# A fault that ends by a timeout strikes only `qwen_process`, whose timeouts are short.
BOTH_MODELS = pytest.mark.parametrize("server", ["whisper_process", "qwen_process"], indirect=True)


@pytest.fixture
def server(request):
    """The server that the test's parameter names, with the texts that it gives when nothing goes wrong."""
    server = request.getfixturevalue(request.param)
    if not hasattr(server, "wanted"):
        server.wanted = [post(server, clip, **FIELDS).json()["text"] for clip in CLIPS]
        assert all(server.wanted)
    wait_for(lambda: server.http.get("/health").is_success)  # An earlier test may have killed its engine.
    return server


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


@BOTH_MODELS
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
    ("server", "fault", "cause", "clip"),
    [
        ("whisper_process", "segfault", "signal 11", 0),
        ("qwen_process", "segfault", "signal 11", 0),
        ("qwen_process", "hang", "hung for 2 s", 1),
    ],
    indirect=["server"],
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


@pytest.mark.parametrize(
    ("server", "number"),
    [("whisper_process", signal.SIGKILL), ("qwen_process", signal.SIGKILL), ("qwen_process", signal.SIGSTOP)],
    indirect=["server"],
)
def test_an_engine_that_is_killed_or_stopped_costs_no_request(server, number):
    engine = server.engine()
    among_neighbours(server, lambda: engine.send_signal(number), joins=False)
    assert not engine.is_running()


@pytest.mark.parametrize(
    ("server", "fault", "complaint"),
    [
        ("whisper_process", b"segfault", "crashed"),
        ("whisper_process", b"allocate", "limit of"),
        ("qwen_process", b"segfault", "crashed"),
        ("qwen_process", b"allocate", "limit of"),
        ("qwen_process", b"hang", "--stall-timeout"),
    ],
    indirect=["server"],
)
def test_a_fault_in_the_audio_decoder_costs_only_its_request(server, fault, complaint):
    reply = among_neighbours(server, lambda: post(server, fault), joins=False)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    assert complaint in reply.text


@BOTH_MODELS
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


def test_a_live_session_whose_audio_keeps_killing_the_engine_is_ended(whisper_process, dial):
    (struck := whisper_process.folder / "struck-segfault").touch()
    line = dial(whisper_process, "/ws")
    line.ask(f'OPTIONS:{{"seed": {SEED_OF["segfault"]}, "chunk_ms": 5000}}')
    line.ask("START")
    line.ask(pcm(samples_of(RIVER)[:24000]))
    assert "died on it" in line.ask("COMMIT")["error"]
    struck.unlink()
    with pytest.raises(ConnectionClosed, match="1008"):
        line.ask("STOP")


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


@pytest.mark.parametrize("server", ["whisper_process"], indirect=True)
def test_a_job_that_keeps_crashing_the_engine_fails_alone(server):
    (struck := server.folder / "struck-segfault").touch()
    forms = [(CLIPS[2], {"seed": SEED_OF["segfault"]}), (CLIPS[1], {})]
    bad, good = (post(server, clip, "jobs", **FIELDS, **more).json()["id"] for clip, more in forms)
    error = wait_for(lambda: server.http.get(f"/v1/audio/jobs/{bad}").json()["error"])
    struck.unlink()
    assert "the engine died on it" in error["message"]
    text = wait_for(lambda: server.http.get(f"/v1/audio/jobs/{good}/result").json().get("text"))
    assert text == server.wanted[1]
