"""`stapes bench serve` against a mock whose delays are known."""

import asyncio
import json
import math
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web

from stapes.bench.load import LoadOptions, Ramp
from stapes.bench.serve import run_benchmark
from stapes.cli.main import main
from tests.bench.mock import USAGE, USUAL, frame

SLOW = [(0.9, frame("the red fox ran")), (0, {"usage": {"completion_tokens": 1}}), (0, "[DONE]")]


@pytest.mark.parametrize("backend", ["openai-audio", "openai-chat"])
def test_each_metric_has_its_known_value(bench, mock, backend, capsys):
    """One client takes the slow request until 0.9 s and a usual one until 1.55; the other, two usual."""
    mock.scripts = [SLOW]
    found = bench(
        f"--backend {backend} --max-concurrency 2 --goodput ttft:500 tpot:101 --metric-percentiles 50,99.9 "
        "--percentile-metrics ttft,tpot,itl,e2el,client_queue_time"
    )
    wanted = {
        "completed": 4,
        "failed": 0,
        "duration": 1.55,
        "total_input_tokens": 33,
        "total_output_tokens": 16,
        "request_throughput": 4 / 1.55,
        "request_goodput": 3 / 1.55,
        "output_throughput": 16 / 1.55,
        "total_token_throughput": 49 / 1.55,
        "max_output_tokens_per_s": 6,
        "max_concurrent_requests": 4,
        "rtfx": 8 / 1.55,
        "wer": 100 * 3 / 16,
        "mean_ttft_ms": 375,
        "median_ttft_ms": 200,
        "std_ttft_ms": np.std([200, 200, 200, 900]),
        "p99.9_ttft_ms": 897.9,
        "mean_tpot_ms": 100,
        "mean_itl_ms": 200,
        "std_itl_ms": 100,
        "mean_e2el_ms": 675,
        "p50_e2el_ms": 600,
        "mean_client_queue_time_ms": (650 + 900) / 4,
    }
    assert {key: found[key] for key in wanted} == pytest.approx(wanted)
    assert found["queue_times"] == pytest.approx([0, 0, 0.65, 0.9])
    assert found["itls"][3] == pytest.approx([0.1, 0.3])
    assert (found["model_id"], found["request_rate"], found["backend"]) == ("some/model", "inf", backend)
    lines = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [
        "============ Serving Benchmark Result ============",
        "Successful requests:                     4",
    ]
    assert "WER (%):                                 18.75" in lines
    assert lines.index("---------------Time to First Token----------------") + 4 == lines.index(
        "P99.9 TTFT (ms):                         897.90"
    )


def test_the_request_is_vllms(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    bench(
        "--num-prompts 1 --header A=b=c --request-id-prefix x- --top-k 3 "
        '--extra-body {"seed":1,"language":null}'
    )
    *_, (_, path, headers, fields) = mock.seen
    assert (path, headers["authorization"], headers["a"], headers["x-request-id"]) == (
        "/v1/audio/transcriptions",
        "Bearer k",
        "b=c",
        "x-0",
    )
    assert fields.pop("file") == Path("a.wav").read_bytes()
    streaming = dict.fromkeys(["stream", "stream_include_usage", "stream_continuous_usage_stats"], b"true")
    assert fields == {
        "model": b"served",
        "max_completion_tokens": b"256",
        "top_k": b"3",
        "seed": b"1",
        **streaming,
    }


FAILURES = {
    "out of memory": [(0, frame("red")), (0, {"error": {"message": "out of memory"}}), (0, "[DONE]")],
    "finish_reason error": [(0, frame("red", finish_reason="error")), (0, "[DONE]")],
    "boom": [(0, frame("red")), (0, b'event: error\ndata: {"message": "boom"}\n\n'), (0, "[DONE]")],
    "in plain text": lambda: web.Response(text='data: {"error": "in plain text"}\n\n'),
    "many": [(0, frame("red")), (0, {"usage": {"completion_tokens": "many"}}), (0, "[DONE]")],
    "broke off": [(0, frame("red"))],
    "no text frame": [(0, USAGE), (0, "[DONE]")],
    "not in OpenAI's form": [(0, "<html>")],
    "HTTP 503 busy": lambda: web.Response(status=503, text="busy"),
    "HTTP 200 with an error": lambda: web.json_response({"error": "no"}),
}


@pytest.mark.parametrize("complaint", FAILURES)
def test_a_failure_adds_no_speed_and_all_of_its_words_count_as_lost(bench, mock, complaint, caplog):
    mock.scripts = [script() if callable(script := FAILURES[complaint]) else script]
    found = bench("--num-prompts 2 --max-concurrency 1")
    assert [found[key] for key in ("completed", "failed", "total_output_tokens", "wer")] == [1, 1, 5, 62.5]
    assert (found["rtfx"], found["mean_ttft_ms"]) == pytest.approx((2 / 0.65, 200))
    assert complaint in found["errors"][0]
    assert complaint in caplog.text


def test_other_servers_streams_and_whole_replies(bench, mock):
    openais = [
        (0.1, {"type": "transcript.text.delta", "delta": "red"}),
        (0.1, {"type": "transcript.text.done", "text": "red", "usage": {"output_tokens": 2}}),
    ]
    raw = (
        b": ping\r\n\r\nevent: a\r\ndata:"
        + json.dumps(frame("r\xe9d"), ensure_ascii=False).encode()
        + b"\r\n\r\ndata: [DONE]"
    )
    split = raw.index(b"\xa9")
    mock.scripts = [openais, [(0, raw[:split]), (0.1, raw[split:])], web.json_response({"text": "fox"})]
    found = bench("--num-prompts 3 --max-concurrency 1")
    assert (found["generated_texts"], found["output_lens"]) == (["red", "r\xe9d", "fox"], [2, 1, 1])


def test_requests_arrive_at_the_rate_after_readiness_warm_ups_and_the_profiler(bench, mock):
    mock.scripts = [web.Response(status=503)]
    bench("--model m --request-rate 2 --burstiness inf --num-warmups 2 --ready-check-timeout-sec 9 --profile")
    order = [headers.get("x-request-id", path).split("-")[0] for _, path, headers, _ in mock.seen]
    assert order == ["ready", "ready", "warm", "warm", "/start_profile", *["bench"] * 4, "/stop_profile"]
    assert np.diff([time for time, *_ in mock.seen[4:9]]) == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("failing", ["/start_profile", "/stop_profile"])
@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_profiler_failure_loses_no_result(bench, mock, caplog, failing, hangs_up):
    def on_profile(request):
        saved_before.append(Path("r.json").exists())
        if request.path == failing and hangs_up:
            request.transport.abort()
        return web.Response(status=500 if request.path == failing else 200)

    saved_before, mock.on_profile = [], on_profile
    assert bench("--profile")["completed"] == 4
    assert saved_before == ([False] if failing == "/start_profile" else [False, True])
    assert "The profiler did not" in caplog.text


def test_a_server_that_refuses_or_never_gets_ready(bench, mock, capsys):
    mock.scripts = [web.Response(status=401, text="no key")] + [web.Response(status=503) for _ in range(3)]
    assert bench("--ready-check-timeout-sec 600", status=1) is None
    assert "refuses the first request: HTTP 401 no key" in capsys.readouterr().err
    assert bench("--ready-check-timeout-sec 2.5", status=1) is None
    assert "is not ready: HTTP 503" in capsys.readouterr().err


def test_files_have_vllms_names_and_can_be_appended_to(bench, mock):
    mock.scripts = [USUAL, USUAL[:1]]
    usual = f"bench serve --port {mock.port} --dataset-path . --skip-tokenizer-init --num-prompts 2".split()
    more = "--save-result --result-dir out --max-concurrency 2 --metadata cpu=x"
    assert main([*usual, *more.split(), "--plot-timeline", "--plot-dataset-stats"]) == 0
    picture, result, page = sorted(Path("out").iterdir())
    assert result.match("openai-audio-infqps-concurrency2-model-*-*.json")
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert (page.name, "<svg" in page.read_text()) == (f"{result.stem}.timeline.html", True)
    assert main([*usual, "--append-result", "--result-filename", str(result)]) == 0
    first, second = map(json.loads, result.read_text().splitlines())
    assert (first["cpu"], first["failed"], second["failed"]) == ("x", 1, 0)
    assert not {"wer", "ttfts"} & first.keys()


def test_an_earlier_result_is_kept_under_a_number(bench):
    for count in (1, 2, 3):
        bench(f"--num-prompts {count}")
    saved = {path.name: json.loads(path.read_text())["completed"] for path in Path().glob("r.json*")}
    assert saved == {"r.json.~1~": 1, "r.json.~2~": 2, "r.json": 3}


@pytest.mark.parametrize(("listed", "sent"), [("other", "openai/whisper-tiny"), ("tiny", "tiny")])
def test_a_short_model_name_is_sent_as_the_server_knows_it(bench, mock, listed, sent):
    mock.listed = listed
    bench("--model tiny")
    assert mock.seen[-1][3]["model"].decode() == sent


@pytest.mark.parametrize(
    "flags",
    ["--base-url a:SECRET@{host}", "--base-url http://{host}?key=SECRET", "--header A:SECRET=="],
)
def test_no_complaint_repeats_a_key(bench, mock, capsys, flags):
    bench(flags.format(host=f"127.0.0.1:{mock.port}"), status=1)
    complaint = capsys.readouterr().err
    assert flags.split()[0] in complaint
    assert "SECRET" not in complaint


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--result-dir a.wav", "cannot be saved"),
        ("--result-filename clips.jsonl", "which is the data set"),
        ("--base-url http://a:b@{host}", "give a password with"),
        ("--header Authorization:abc==", "NAME=VALUE"),
        ("--goodput itl:5", "--goodput takes"),
        ("--percentile-metrics tttf", "--percentile-metrics takes"),
        ("--ramp-up-strategy linear", "a ramp needs"),
        ("--backend openai-chat --endpoint /v1/audio/transcriptions", "needs an endpoint like"),
        ("--asr-max-audio-len-sec 1", "no clips of the wanted length"),
    ],
)
def test_a_mistake_shows_before_any_request(bench, mock, capsys, flags, complaint):
    bench(flags.format(host=f"127.0.0.1:{mock.port}"), status=1)
    assert complaint in capsys.readouterr().err
    assert mock.seen == []


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_gaps_follow_a_gamma_distribution(burstiness):
    arrivals = LoadOptions(rate=5, burstiness=burstiness).arrivals(20000)
    assert arrivals[-1] == pytest.approx(4000)
    assert np.diff(arrivals).std() * 5 == pytest.approx(burstiness**-0.5, rel=0.05)


@pytest.mark.parametrize(("strategy", "rates"), [("linear", [1, 5, 9]), ("exponential", [1, 3, 9])])
def test_a_ramp(strategy, rates):
    arrivals = LoadOptions(ramp=Ramp(strategy, 1, 9), burstiness=math.inf).arrivals(3)
    assert [1 / (b - a) for a, b in pairwise([0, *arrivals])] == pytest.approx(rates)


def test_an_interrupted_run_keeps_what_it_has(bench, mock, monkeypatch):
    async def interrupted(plan):
        with suppress(TimeoutError):
            await asyncio.wait_for(run_benchmark(plan), 5)
        return SimpleNamespace(answered=True)

    monkeypatch.setattr("stapes.bench.serve.run_benchmark", interrupted)
    mock.scripts = [USUAL, [(9, "[DONE]")]]
    found = bench("--max-concurrency 1 --profile")
    assert (found["errors"], mock.seen[-1][1]) == (["", "interrupted"], "/stop_profile")


def test_scoring_metadata_and_keys(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    mock.scripts = [web.Response(status=401, text="secret is wrong")]
    found = bench("--endpoint /v1/audio/translations --metadata backend=avx2")
    assert ("wer" in found, found["metadata_backend"]) == (False, "avx2")
    assert "HTTP 401 (hidden) is wrong" in found["errors"]
    Path("clips.jsonl").write_text('{"audio": "a.wav", "text": "um red fox ran"}')
    assert bench("--language auto")["wer"] == 0
    assert "language" not in mock.seen[-1][3]
