import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.running import raw_post, serving, wait_for
from tests.spoken import DOOR, long_speech, wav_bytes

ROUTE = "/v1/audio/transcriptions"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inspects processes through /proc")


def cpu_seconds(process):
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children()])


def is_idle(process):
    before = cpu_seconds(process)
    time.sleep(1)
    return cpu_seconds(process) - before < 0.025


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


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
    assert "Traceback" not in server.log.read_text()


def test_a_killed_engine_is_replaced_and_a_stream_goes_on(server):
    files = {"file": wav_bytes(long_speech(8))}
    wanted = server.http.post(ROUTE, files=files).json()["text"]
    with server.http.stream("POST", ROUTE, files=files, data={"stream": "true"}) as reply:
        lines = filter(None, reply.iter_lines())
        frames = [next(lines)]
        server.engine().kill()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        frames += lines
    assert "".join(json.loads(frame[6:]).get("delta", "") for frame in frames[:-1]) == wanted
    assert server.http.get("/health").status_code == 200


def test_flags_reach_the_engine_and_sigterm_lets_requests_finish(tmp_path):
    flags = "--dtype bf16 --quantization int8 --fold off --max-model-len 0.2k --max_num_seqs=3"
    with (
        serving(
            tmp_path, *flags.split(), "--model", "openai/whisper-tiny", "--served-model-name", "ear"
        ) as server,
        ThreadPoolExecutor() as pool,
    ):
        version = server.http.get("/version").json()
        found = [version[key] for key in ("quantization", "dtype", "fold", "max_model_len", "max_num_seqs")]
        assert found == ["int8", "bfloat16", False, 200, 3]

        children, start = server.process.children(), cpu_seconds(server.engine())
        reply = pool.submit(server.audio.transcriptions.create, model="ear", file=wav_bytes(long_speech(6)))
        wait_for(lambda: cpu_seconds(server.engine()) > start + 0.1)
        for process in (server.process, *children):
            process.terminate()
        assert reply.result().text.count("kitchen") == 6
        assert server.process.wait(60) == 0
    assert all_ended(children)
    assert "died" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


def test_no_process_outlives_a_killed_server(tmp_path):
    with serving(tmp_path, "openai/whisper-tiny") as server:
        children = server.process.children()
        assert len(children) == 3
        server.process.send_signal(signal.SIGKILL)
        assert wait_for(lambda: all_ended(children))


def test_a_start_that_fails_says_why_in_one_line(server):
    def last_words(*flags):
        run = subprocess.run(
            [sys.executable, "-m", "stapes", "serve", "openai/whisper-tiny", *flags],
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert run.returncode == 1
        return run.stderr

    port = server.http.base_url.port
    assert (
        last_words("--port", str(port))
        == f"stapes: cannot listen on 127.0.0.1:{port}: Address already in use\n"
    )
    too_long = "stapes: max_model_len must be from 8 to 448 for openai/whisper-tiny, not 4096\n"
    assert last_words("--port", "0", "--max-model-len", "4K") == too_long
