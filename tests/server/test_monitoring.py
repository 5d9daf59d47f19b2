"""The profiled benchmark as vLLM's users run it, and what the server says of itself."""

import shlex

import pytest

from stapes import LLM, EngineError, InvalidRequestError
from tests.server.monitoring import SERVE, events_of, metrics, run_profiled_benchmark
from tests.server.running import MODEL, post, serving_in_process
from tests.spoken import DOOR


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored")
    flags = shlex.split(SERVE.replace("FOLDER", str(folder / "traces")))
    with serving_in_process(folder, MODEL, *flags) as running:
        running.traces = folder / "traces"
        yield running


def test_the_profiled_benchmark_runs_to_its_end_and_leaves_a_trace(server, tmp_path):
    run_profiled_benchmark(server, tmp_path)
    [trace], [summary] = (
        server.traces.glob("rank0.*.pt.trace.json.gz"),
        server.traces.glob("rank0.*.summary.txt"),
    )
    first = next(event["args"] for event in events_of(trace) if event.get("name") == "stapes::attention")
    assert first["Input Dims"][0][1] == 384
    rows = first["Input Dims"][0][0]
    assert 0 < first["flops"] <= 4 * 384 * rows * (rows + 120)  # with the keys of the constant padding
    assert all(name in summary.read_text() for name in ("stapes::paged_attention", "aten::addmm", "x384"))


def test_the_profilers_routes(server):
    def start(**body):
        return server.http.post("/start_profile", json=body)

    assert server.http.post("/stop_profile").status_code == 200
    assert start(profile_prefix="../up").json()["error"]["param"] == "profile_prefix"
    assert start(profile_prefix="part", delay_iterations=1, max_iterations=2).status_code == 200
    assert start().status_code == 409
    assert post(server).json()["text"] == DOOR.text
    [trace] = server.traces.glob("part_*.gz")
    assert not [event for event in events_of(trace) if "RecordFunctionFast" in event.get("name", "")]
    assert sum(event.get("name") == "engine step" for event in events_of(trace)) == 2
    assert start().status_code == server.http.post("/stop_profile").status_code == 200


def test_profiling_in_python_counts_operations_and_its_failure_costs_nothing(tmp_path, tiny):
    folder = tmp_path / "traces"
    config = {
        "torch_profiler_dir": str(folder),
        "torch_profiler_record_shapes": True,
        "torch_profiler_use_gzip": False,
    }
    with LLM(MODEL, profiler_config=config) as llm:
        llm.start_profile()
        assert llm.transcribe(DOOR.path) == tiny.transcribe(DOOR.path)
        llm.stop_profile()
        [trace] = folder.glob("*.json")
        products = [event["args"] for event in events_of(trace) if event.get("name") == "stapes::int8_linear"]
        assert len(products) > 100
        for product in products:
            (rows, inputs), *_, (_, outputs) = product["Input Dims"]
            assert product["flops"] == 2 * rows * inputs * outputs

        folder.rename(tmp_path / "moved")
        folder.write_text("a file, where the folder was")
        llm.start_profile(max_iterations=1)
        assert llm.transcribe(DOOR.path).text == DOOR.text
        llm.start_profile()
        with pytest.raises(EngineError, match="the profiler failed"):
            llm.stop_profile()
    with pytest.raises(InvalidRequestError, match="profiler_config"):
        tiny.start_profile()


def test_a_forgotten_profile_ends_before_memory_does(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("stapes.engine.metrics.profiler._SHARE_OF_MEMORY", -1)
    with LLM(MODEL, profiler_config={"torch_profiler_dir": str(tmp_path)}) as llm:
        llm.start_profile()
        assert llm.transcribe(DOOR.path).text == DOOR.text
    assert "too much memory" in caplog.text
    assert len(list(tmp_path.glob("*.gz"))) == 1


def test_metrics_count_a_request(server):
    before = metrics(server)
    *_, done = server.audio.transcriptions.create(model=MODEL, file=DOOR.path, language="en", stream=True)
    after, tokens = metrics(server), done.usage.output_tokens
    wanted = {
        "vllm:prompt_tokens_total": done.usage.input_tokens,
        "vllm:generation_tokens_total": tokens,
        "vllm:request_success_total stop": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_bucket +Inf": tokens - 1,
        "vllm:request_generation_tokens_sum": tokens,
        "vllm:request_generation_tokens_bucket 5.0": 0,
        "vllm:request_generation_tokens_bucket 10.0": 1,
        "vllm:iteration_tokens_total_count": tokens,
        "stapes:audio_seconds_total": len(DOOR.pcm(10**6)) / 64000,
        "stapes:fallbacks_total": 0,
    }
    assert {name: after[name] - before[name] for name in wanted} == pytest.approx(wanted)
    parts = sum(after[f"vllm:request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(after["vllm:e2e_request_latency_seconds_sum"])
    assert (after["vllm:num_requests_running"], after["vllm:kv_cache_usage_perc"]) == (0, 0)
    assert after["http_requests_total /v1/audio/transcriptions POST 2xx"] > 0
