"""Past each limit comes a refusal that names it, and the server goes on."""

import io
import json
import os
import socket
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from stapes.audio.decode import from_array
from stapes.config.limits import Budget, RequestLimits, Share
from stapes.errors import UnavailableError
from tests.audio.media import encode, tone
from tests.server.chat_parts import audio, encoded, saved_tensor, user
from tests.server.faults import engine_hooks
from tests.server.running import post, raw_post, read_all, serving_in_process, wait_for
from tests.spoken import wav_bytes

FLAGS = (
    "--max-json-bytes 3M --max-json-values 5000 --max-text-length 50k --max-tensor-bytes 100k "
    "--max-num-queued-reqs 4 --max-buffer-bytes 40M --max-biased-tokens 3 "
    "--max-bad-word-tokens 50 --enable-prompt-embeds --quantization int8 --limit-mm-per-prompt audio=2"
)
VARIABLES = {
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "1",
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": "60",
    "VLLM_MAX_STOP_STRINGS": "2",
}
QUICK = {"fallback": "false", "max_completion_tokens": "2"}
LONG_OPUS = encode("ogg", "libopus", np.zeros(16000 * 61, np.float32))


@pytest.fixture(scope="module")
def running(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    with (
        patch.dict(os.environ, VARIABLES),
        engine_hooks(folder),
        serving_in_process(folder, saved("qwen3-asr")[0], *FLAGS.split()) as server,
    ):
        yield server


@pytest.fixture
def server(running):
    yield running
    wait_for(lambda: running.held() == (0, 0))
    assert post(running, **QUICK).is_success
    assert "Traceback" not in running.log.read_text()


@pytest.fixture
def impatient(server):
    with server.with_flags("--stall-timeout", "1") as limited:
        yield limited


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def clip(data):
    return {"type": "input_audio", "input_audio": {"data": encoded(data)}}


def test_the_size_of_a_file_is_exact(server):
    whole = wav_bytes(tone(33))[: 1 << 20]
    assert post(server, whole, **QUICK).is_success
    reply = post(server, whole + b"0")
    assert "1048576 bytes (--max-upload-bytes, VLLM_MAX_AUDIO_CLIP_FILESIZE_MB)" in refusal(reply)
    assert reply.json()["error"]["param"] == "audio_filesize_mb"


@pytest.mark.parametrize(
    ("route", "kind", "flag"),
    [
        ("/asr", "multipart/form-data; boundary=b", "--max-upload-bytes"),
        ("/tokenize", "application/json", "--max-json-bytes"),
    ],
)
def test_a_body_is_refused_by_its_stated_length_or_else_as_it_comes(server, impatient, route, kind, flag):
    headers = {"content-type": kind, "content-length": str(10**12)}
    with raw_post(impatient, route, headers=headers) as connection:
        assert flag.encode() in read_all(connection)
    file_header = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    opening = file_header if route == "/asr" else b""
    unstated = iter([opening, *[b" " * 65536] * 64])
    assert flag in refusal(server.http.post(route, content=unstated, headers={"content-type": kind}))


def test_a_form(server):
    assert "--max-audio-seconds, VLLM_MAX_AUDIO_DECODE_DURATION_S" in refusal(post(server, LONG_OPUS))
    assert "--max-text-length" in refusal(post(server, prompt="a" * 30000, hotwords="b" * 30000))
    assert "more than 2048 fields" in refusal(post(server, **{"keywords[]": ["a"] * 3000}))
    stereo = encode("ogg", "libopus", np.zeros((2, 16000 * 31), np.float32))
    assert "over its channels" in refusal(post(server, stereo, channels="separate"))


def deflated(tensor):
    torch.save(tensor, saved := io.BytesIO())
    with (
        zipfile.ZipFile(saved) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return encoded(file.getvalue())


class Allocating:
    def __reduce__(self):
        return (bytearray, (1 << 40,))


def embeddings(data):
    return {"messages": user({"type": "prompt_embeds", "data": data})}


BODIES = {
    "--max-audio-seconds": {"messages": user(clip(LONG_OPUS))},
    "--max-upload-bytes": {"messages": user(clip(bytes(2**20 + 1)))},
    "--limit-mm-per-prompt": {"messages": user(*[audio(tone(1))] * 3)},
    "--max-text-length": {"messages": user("a" * 50001)},
    "characters of text": {"chat_template_kwargs": {"data": "a" * 50001}},
    "--max-stop-length": {"stop": "a" * 257},
    "--max-json-values": {"stop_token_ids": [1] * 5001},
    "--max-json-depth": {"stop": json.loads("[" * 33 + "]" * 33)},
    "larger than the limit of 100000 bytes (--max-tensor-bytes)": embeddings(
        saved_tensor(torch.ones(200, 128))
    ),
    "length or --max-tensor-bytes": embeddings(saved_tensor(torch.ones(1).expand(200, 128))),
    "uncompressed": embeddings(deflated(torch.ones(100, 128))),
    "one dense tensor": embeddings(saved_tensor(Allocating())),
    "VLLM_MAX_STOP_STRINGS": {"stop": ["a", "b", "c"]},
    "--max-biased-tokens": {"logit_bias": dict.fromkeys("1234", 1)},
    "--max-bad-word-tokens": {"bad_words": ["xq" * 50]},
    "--max-buffer-bytes": {"messages": user(audio(tone(30))), "n": 20},
}


@pytest.mark.parametrize("named", BODIES)
def test_a_json_body(server, named):
    assert named in refusal(
        server.http.post("/v1/chat/completions", json={"messages": user("a")} | BODIES[named])
    )


def test_a_request_for_too_many_choices(server):
    assert "--max-choices" in refusal(
        server.http.post("/v1/completions", json={"prompt": ["a"] * 9, "n": 128})
    )


@pytest.mark.parametrize(
    ("flag", "requests", "samples"), [("--max-num-queued-reqs", 4, 1), ("--max-buffer-bytes", 1, 6)]
)
def test_overload_gives_503_and_passes(server, flag, requests, samples):
    def ask():
        body = {"messages": user(audio(tone(30))), "n": samples, "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body)

    (server.folder / "gate").write_text("99")
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(ask) for _ in range(requests)]
        wait_for(lambda: server.held()[0] == requests * samples)
        turned_away, health = ask(), server.http.get("/health")
        decoded = server.http.get("/v1/audio/jobs/any/audio")
        (server.folder / "gate").unlink()
        assert all(reply.result().is_success for reply in waiting)
    assert decoded.status_code == (503 if flag == "--max-num-queued-reqs" else 404)
    assert flag in refusal(turned_away, 503)
    assert (turned_away.headers["retry-after"], health.status_code) == ("2", 200)
    assert ask().is_success


def test_stalled_and_trickling_clients_are_let_go(impatient):
    address = impatient.http.base_url.host, impatient.http.base_url.port
    headers = {"content-type": "multipart/form-data; boundary=b", "content-length": "99999"}
    with ExitStack() as stack:
        silent, headless = (stack.enter_context(socket.create_connection(address, 60)) for _ in range(2))
        headless.sendall(b"POST /asr HTTP/1.1\r\nHost: a")
        stalled, trickling = (
            stack.enter_context(raw_post(impatient, route, headers=headers))
            for route in ("/asr", "/tokenize")
        )
        with suppress(ConnectionError):  # On a busy machine, the timeout may come first.
            for _ in range(6):
                trickling.sendall(b" ")
                time.sleep(0.1)
        for upload in (stalled, trickling):
            assert (reply := read_all(upload)).startswith(b"HTTP/1.1 408")
            assert b"--stall-timeout" in reply
        assert read_all(silent) == read_all(headless) == b""
    assert post(impatient, **QUICK).is_success


@pytest.mark.slow
def test_a_reader_that_stops_reading_is_let_go(server, impatient):
    body = {"prompt": "a", "n": 2, "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 7}
    with raw_post(impatient, "/v1/completions", json=body) as connection:
        port = connection.getsockname()[1]
        wait_for(lambda: server.held()[0])
        wait_for(lambda: all(not c.raddr or c.raddr.port != port for c in server.process.net_connections()))
        assert b"[DONE]" not in read_all(connection)


@pytest.mark.slow
def test_a_stream_is_not_charged_for_what_it_has_delivered(server):
    body = {"prompt": "a", "n": 8, "max_tokens": 600, "ignore_eos": True, "logprobs": 20}
    assert "error" not in server.http.post("/v1/completions", json=body | {"stream": True}).text[-500:]
    assert "--max-buffer-bytes" in refusal(server.http.post("/v1/completions", json=body))


def test_one_large_request_does_not_shut_out_small_ones():
    budget = Budget(RequestLimits(max_buffer_bytes=3200))
    with Share(budget) as large, Share(budget) as small:
        large.take(3200)
        small.take(100)
        with pytest.raises(UnavailableError):
            small.take(1)
        small.take(700, begun=True)
        with pytest.raises(UnavailableError):
            small.take(1, begun=True)
    large.take(5)
    assert budget.held == 0


def test_a_long_recording_leaves_room_on_the_disk_for_short_ones(monkeypatch):
    monkeypatch.setattr("os.fstatvfs", lambda _: SimpleNamespace(f_bavail=5, f_blocks=100, f_frsize=4096))
    from_array(tone(1)).close()
    with pytest.raises(UnavailableError, match="nearly full"):
        from_array(np.zeros(16000 * 600, np.float32))
