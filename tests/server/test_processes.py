"""The server's processes: what each loads, how they end, and what outlasts an engine."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from stapes.audio.decoder_pool import pool_for
from stapes.config.limits import RequestLimits
from tests.server.faults import faulty_serving
from tests.server.monitoring import metrics
from tests.server.realtime_client import Connection, final_events, joined, pcm
from tests.server.running import MODEL, all_ended, parse_flags, post, raw_post, serving, wait_for
from tests.spoken import DOOR, long_speech, samples_of, wav_bytes, words

ROUTE = "/v1/audio/transcriptions"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="inspects processes through /proc"),
    pytest.mark.xdist_group("server"),
]


@pytest.fixture
def server(whisper_process):
    """Other tests kill its engine and fill its log with tracebacks, so this test's lines are set apart."""
    wait_for(lambda: whisper_process.http.get("/health").is_success)
    earlier = len(whisper_process.log.read_text())
    yield whisper_process
    assert "Traceback" not in whisper_process.log.read_text()[earlier:]


def cpu_seconds(process):
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children()])


def is_idle(process):
    before = cpu_seconds(process)
    time.sleep(1)
    return cpu_seconds(process) - before < 0.025


def test_only_the_engine_loads_pytorch(server):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert [p for p in [server.process, *server.process.children()] if has_torch(p)] == [server.engine()]


@pytest.mark.parametrize("stream", ["true", "false"])
@pytest.mark.slow
def test_a_client_that_leaves_stops_its_work_and_the_server_goes_idle(server, stream):
    def send(rounds):
        return raw_post(
            server, ROUTE, files={"file": wav_bytes(long_speech(rounds))}, data={"stream": stream}
        )

    engine = server.engine()
    start = cpu_seconds(engine)
    server.http.post(ROUTE, files={"file": wav_bytes(long_speech(4))}).raise_for_status()
    four_rounds, start = cpu_seconds(engine) - start, cpu_seconds(engine)
    with send(200):
        wait_for(lambda: cpu_seconds(engine) - start > four_rounds / 4)
    wait_for(lambda: is_idle(server.process))
    assert cpu_seconds(engine) - start < 10 * four_rounds  # All of it would take 50 times as much.
    assert server.http.post(ROUTE, files={"file": DOOR.path.read_bytes()}).json()["text"] == DOOR.text


def test_a_killed_engine_is_replaced_and_a_stream_and_the_metrics_go_on(server):
    files = {"file": wav_bytes(long_speech(8))}
    wanted = server.http.post(ROUTE, files=files).json()["text"]
    before = metrics(server)
    with server.http.stream("POST", ROUTE, files=files, data={"stream": "true"}) as reply:
        lines = filter(None, reply.iter_lines())
        frames = [next(lines)]
        server.engine().kill()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        # A request that comes during the restart waits for it.
        assert post(server, temperature="2", seed="1", max_completion_tokens="30", language="en").is_success
        frames += lines
    assert "".join(json.loads(frame[6:]).get("delta", "") for frame in frames[:-1]) == wanted
    assert server.http.get("/health").status_code == 200
    after = metrics(server)
    assert after["stapes:engine_restarts_total"] == before["stapes:engine_restarts_total"] + 1
    assert after["vllm:generation_tokens_total"] > before["vllm:generation_tokens_total"]


def test_sessions_share_the_engine_with_files_and_outlast_it(server, dial):
    def session(line):
        line.speak(pcm(long_speech(5)), 1 << 20)
        line.until("delta")
        return line

    lines = [dial(server) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Connection.update, lines))
        file = pool.submit(post, server)
        list(pool.map(session, lines))
        server.engine().kill()
        for events in pool.map(Connection.commit, lines):
            assert events[-1]["transcript"].endswith(joined(events))
            assert [w for w in words(events[-1]["transcript"]) if w in ("river", "door", "kitchen")] == [
                "river",
                "door",
                "kitchen",
            ] * 5
        assert file.result().json()["text"] == DOOR.text


def test_ids_and_throughput_are_logged(server):
    files, headers = {"file": DOOR.path.read_bytes()}, {"x-request-id": "abc 1%s"}
    reply = server.http.post(
        "/v1/audio/transcriptions", files=files, data={"stream": "true"}, headers=headers
    )
    assert reply.headers["x-request-id"] == "abc_1_s"
    assert '"id": "transcribe-abc_1_s"' in reply.text
    assert len({server.http.get("/nothing").headers["x-request-id"] for _ in range(2)}) == 2
    wait_for(lambda: "Request abc_1_s: POST /v1/audio/transcriptions 200 in" in server.log.read_text())
    wait_for(lambda: "Avg generation throughput" in server.log.read_text())


def test_idle_connections_cannot_use_up_the_descriptors(qwen_process):
    url = qwen_process.http.base_url
    with ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection((url.host, url.port)))
        assert post(qwen_process, fallback="false", max_completion_tokens="2").is_success
    assert "room for 31 requests" in qwen_process.log.read_text()


def test_flags_reach_the_engine_and_sigterm_lets_requests_and_sessions_finish(tmp_path, dial):
    flags = "--dtype bf16 --quantization int8 --fold off --max-model-len 0.2k --max_num_seqs=3"
    with (
        serving(tmp_path, *flags.split(), "--model", MODEL, "--served-model-name", "ear") as server,
        ThreadPoolExecutor() as pool,
    ):
        version = server.http.get("/version").json()
        found = [version[key] for key in ("quantization", "dtype", "fold", "max_model_len", "max_num_seqs")]
        assert found == ["int8", "bfloat16", False, 200, 3]

        line = dial(server)
        line.update(transcription={"chunk_ms": 10000})
        line.speak(pcm(samples_of(DOOR)))
        line.send("session.update", session={})
        line.until("session.updated")  # So the audio before it has arrived.

        children, start = server.process.children(), cpu_seconds(server.engine())
        reply = pool.submit(server.audio.transcriptions.create, model="ear", file=wav_bytes(long_speech(6)))
        wait_for(lambda: cpu_seconds(server.engine()) > start + 0.1)
        for process in (server.process, *children):
            process.terminate()
        assert reply.result().text.count("kitchen") == 6
        assert final_events(line) == (words(DOOR.text), "the server is shutting down", 1012)
        assert server.process.wait(60) == 0
    assert all_ended(children)
    assert "died" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


def test_sigterm_waits_only_so_long_and_then_says_so(tmp_path):
    with (
        faulty_serving(tmp_path, MODEL, "--shutdown-timeout", "1") as server,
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


def test_no_process_outlives_a_killed_server(tmp_path):
    with serving(tmp_path, MODEL) as server:
        children = server.process.children()
        assert len(children) == 1 + pool_for(parse_flags(MODEL)[0], RequestLimits()).size
        server.process.send_signal(signal.SIGKILL)
        assert wait_for(lambda: all_ended(children))


def test_a_start_that_fails_says_why_in_one_line(server):
    def failure_message(*flags):
        run = subprocess.run(
            [sys.executable, "-m", "stapes", "serve", MODEL, *flags],
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert run.returncode == 1
        return run.stderr

    port = server.http.base_url.port
    assert (
        failure_message("--port", str(port))
        == f"stapes: cannot listen on 127.0.0.1:{port}: Address already in use; "
        "stop the program that has it, or choose another with --port\n"
    )
    too_long = "stapes: max_model_len must be from 8 to 448 for openai/whisper-tiny, not 4096\n"
    assert failure_message("--port", "0", "--max-model-len", "4K") == too_long
