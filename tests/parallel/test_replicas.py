"""Two engines behind one port."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.faults import CLIPS, FIELDS, SEED_OF, faulty_serving, streamed_text
from tests.server.running import post, wait_for
from tests.spoken import DOOR, long_speech, wav_bytes

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="binds and inspects processes"),
    pytest.mark.all_cores,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    flags = ["-dp", "2", "--profiler-config.torch_profiler_dir", str(folder / "traces")]
    with faulty_serving(folder, "openai/whisper-tiny", *flags) as running:
        running.engines = lambda: [
            c for c in running.process.children() if "stapes.engine.worker" in c.cmdline()
        ]
        (folder / "struck-pause").touch()
        yield running


def by_engine(server, name):
    return [
        float(value) for value in re.findall(rf"^{name}{{.*}} (.*)", server.http.get("/metrics").text, re.M)
    ]


def test_the_cores_are_shared_out_and_each_leaves_a_trace(server):
    first, second = (set(engine.cpu_affinity()) for engine in server.engines())
    assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1
    assert server.http.post("/start_profile").is_success and server.http.post("/stop_profile").is_success
    assert sorted(path.name[:9] for path in (server.folder / "traces").glob("*.gz")) == [
        "dp0_rank0",
        "dp1_rank0",
    ]


def test_only_the_web_process_has_pydantic_and_only_the_engines_have_pytorch(server):
    def libraries(process):
        paths = " ".join(region.path for region in process.memory_maps())
        return {name for name in ("pydantic_core", "libtorch") if name in paths}

    assert post(server).is_success
    assert libraries(server.process) == {"pydantic_core"}
    assert list(map(libraries, server.engines())) == [{"libtorch"}] * 2


def test_requests_go_where_the_least_audio_is_queued(server):
    before = by_engine(server, "vllm:e2e_request_latency_seconds_count")
    slow = FIELDS | {"seed": SEED_OF["pause"], "max_completion_tokens": "200"}
    with ThreadPoolExecutor() as pool:
        long = pool.submit(post, server, wav_bytes(long_speech(2)[: 28 * 16000]), **slow)
        wait_for(lambda: by_engine(server, "vllm:num_requests_running") == [1, 0])
        assert {r.json()["text"] for r in pool.map(lambda _: post(server, **slow), range(3))} == {DOOR.text}
        assert long.result().is_success
    after = by_engine(server, "vllm:e2e_request_latency_seconds_count")
    assert [now - then for now, then in zip(after, before, strict=True)] == [1, 3]


def test_one_that_dies_for_good_costs_no_request_and_no_health(server):
    wanted = [post(server, clip, **FIELDS).json()["text"] for clip in CLIPS]
    (server.folder / "no-start").touch()
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(post, server, c, **FIELDS, seed=SEED_OF["pause"], stream="true") for c in CLIPS
        ]
        wait_for(lambda: all(by_engine(server, "vllm:num_requests_running")))
        server.engines()[0].kill()
        assert post(server).json()["text"] == DOOR.text
        assert server.http.get("/health").is_success
        assert [streamed_text(reply.result()) for reply in replies] == wanted
    assert sum(by_engine(server, "stapes:engine_restarts_total")) == 1
