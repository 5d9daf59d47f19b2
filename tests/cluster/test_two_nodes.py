"""A real Ray cluster of two nodes on this machine."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from stapes.audio.manifest import load_manifest
from stapes.bench.scoring import error_rate
from tests.server.realtime_client import dial, pcm  # noqa: F401
from tests.server.running import free_port, post, serving, wait_for
from tests.shared_speech import SPEECH
from tests.spoken import DOOR, samples_of

pytestmark = pytest.mark.slow
MODEL = "openai/whisper-tiny"


def test_the_official_client_transcribes_through_ray_serve_which_scales_up(cluster, tmp_path, dial):  # noqa: F811
    flags = ["--ray-address", cluster.address, "--port", free_port(), "--api-key", "unused"]
    with serving(tmp_path, MODEL, *flags, variables=cluster.variables) as server:

        def transcribe(**fields):
            return server.audio.transcriptions.create(model=MODEL, file=DOOR.path, **fields)

        assert transcribe().text == DOOR.text
        assert [*transcribe(stream=True)][-1].text == DOOR.text
        assert (post(server).status_code, server.http.get("/health").status_code) == (401, 200)
        with pytest.raises(openai.BadRequestError, match="klingon"):
            transcribe(language="klingon")
        line = dial(server, additional_headers={"Authorization": "Bearer unused"})
        line.update()
        line.speak(pcm(samples_of(DOOR)))
        assert line.commit()[-1]["transcript"] == DOOR.text
        line.socket.close()

        second = [sys.executable, "-m", "stapes", "serve", MODEL, *flags]
        refused = subprocess.run(second, env=os.environ | cluster.variables, capture_output=True, text=True)
        assert "running on this cluster already" in refused.stderr

        [engine] = cluster.engines()
        engine.kill()
        assert transcribe().text == DOOR.text

        def keep_asking(_):
            while len(cluster.engines()) < 2:
                assert transcribe().text == DOOR.text

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(keep_asking, range(32), timeout=180))
    assert server.process.returncode == 0
    wait_for(lambda: not cluster.engines())


def test_a_serve_config_takes_the_flags_as_its_args(cluster):
    code = f"""
import ray, stapes, httpx
from ray import serve
ray.init({cluster.address!r})
serve.start(http_options={{"port": {(port := free_port())}}})
flags = {{"model": {MODEL!r}, "served_model_name": ["a", "b"], "max-workers": 1}}
serve.run(stapes.ray_app(flags), route_prefix="/asr")
print("models", [card["id"] for card in httpx.get("http://127.0.0.1:{port}/asr/v1/models").json()["data"]])
serve.shutdown()"""
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | cluster.variables, capture_output=True, text=True
    )
    assert "models ['a', 'b']" in run.stdout, run.stderr


def test_each_file_gets_one_row_though_a_worker_is_killed_and_the_job_stopped(cluster, tmp_path):
    manifest = SPEECH / "librispeech/clean.jsonl"
    if not manifest.exists():
        for index in range(120):
            (tmp_path / f"{index}.wav").symlink_to(DOOR.path)
        rows = (json.dumps({"audio": f"{index}.wav", "text": DOOR.text}) for index in range(120))
        (manifest := tmp_path / "manifest.jsonl").write_text("\n".join(rows))
    clips, output, progress = load_manifest(manifest), tmp_path / "out.jsonl", tmp_path / "out.jsonl.progress"
    command = [sys.executable, "-m", "stapes", "batch", manifest, "-o", output, "--model", MODEL]

    def start():
        variables = os.environ | cluster.variables | {"RAY_ADDRESS": cluster.address}
        return subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)

    def done():
        assert job.poll() is None, job.stderr.read()
        return progress.read_text().count("\n") if progress.exists() else 0

    job = start()
    wait_for(lambda: done() >= 8 and len(cluster.engines()) == 2)
    cluster.engines()[0].parent().kill()
    wait_for(lambda: done() >= len(clips) // 3)
    job.send_signal(signal.SIGKILL)
    job.communicate()
    assert not output.exists()
    wait_for(lambda: not cluster.engines())

    job = start()
    wait_for(lambda: done() >= len(clips) // 2 and cluster.engines())
    cluster.engines()[0].parent().kill()
    log = job.communicate(timeout=300)[1]
    assert (job.returncode, "are done already" in log, progress.exists()) == (0, True, False), log
    rows = list(map(json.loads, output.read_text().splitlines()))
    assert [row["audio"] for row in rows] == [str(clip.audio) for clip in clips]
    assert error_rate(clips, [row["text"] for row in rows]) < 12
