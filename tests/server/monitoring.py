"""Reading a server's metrics and traces, and the profiled benchmark as vLLM's users run it."""

import gzip
import json
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.bench.hub_copy import save_hub_copy
from tests.server.running import MODEL
from tests.shared_speech import manifest
from tests.spoken import DOOR, KEYS, RIVER, TRAIN

SERVE = (
    "--host 127.0.0.1 --dtype bfloat16 --max-model-len 448 --max-num-seqs 128 --profiler-config "
    """'{"profiler":"torch","torch_profiler_dir":"FOLDER","torch_profiler_record_shapes":true,"""
    """"torch_profiler_with_flops":true}'"""
)
BENCH = (
    f"bench serve --backend openai-audio --model {MODEL} --endpoint /v1/audio/transcriptions "
    "--host 127.0.0.1 --dataset-name hf --dataset-path openslr/librispeech_asr --hf-subset clean "
    "--hf-split test --num-prompts 32 --max-concurrency 32 --no-stream --no-oversample "
    "--ready-check-timeout-sec 600 --profile"
)


def metrics(server):
    """By name, followed by the values of any labels besides the usual two."""
    found = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if ":" in name and "websocket" not in name:
                assert (labels.pop("model_name"), labels.pop("engine")) == (MODEL, "0")
            found[" ".join([name, *labels.values()])] = value
    return found


def events_of(trace):
    with (gzip.open if trace.suffix == ".gz" else open)(trace) as file:
        return json.load(file)["traceEvents"]


def run_profiled_benchmark(server, tmp_path):
    real = [(row["audio"], row["text"]) for row in manifest("librispeech/clips32.jsonl")[:4]]
    clips = real or [(clip.path, clip.text) for clip in (RIVER, DOOR, KEYS, TRAIN)]
    save_hub_copy(tmp_path / "openslr/librispeech_asr", clips)
    command = [sys.executable, "-m", "stapes", *BENCH.split(), "--port", str(server.http.base_url.port)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (run.returncode, "The profiler has stopped" in run.stderr) == (0, True), run.stderr
    table = {
        label: float(value)
        for label, _, value in (line.partition(":") for line in run.stdout.splitlines())
        if value
    }
    assert (table["Successful requests"], table["Failed requests"], table["Total input tokens"]) == (4, 0, 28)
    assert table["WER (%)"] < 20
