"""`stapes serve` on a GPU, given the requests that have killed other engines there.

Unlike the other checks, this one needs Stapes to be installed.
"""

import base64
import io
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch

from benchmarks.engines.engine import Launch
from benchmarks.gpu.models import Clip, config_of, make_clips, save_config, save_weights
from benchmarks.server import run_server
from benchmarks.stand_ins import save_tokenizer
from benchmarks.traffic import wav

_MODEL = "qwen2-audio"
_TOKENS = 24
_AUDIO_TOKENS_PER_SECOND = 25
_FLAGS = "--enable-prompt-embeds --enable-mm-embeds --max-model-len 4096 --gpu-memory-utilization 0.1"


def _audio(clip: Clip) -> dict[str, Any]:
    data = base64.b64encode(wav(clip)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def _embeddings(rows: int) -> str:
    width = config_of(_MODEL, small=True)["text_config"]["hidden_size"]
    torch.save(torch.randn(rows, width, generator=torch.Generator().manual_seed(0)), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def _ask(url: str, part: dict[str, Any], **fields: float) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": _TOKENS, "ignore_eos": True}
    body |= {"temperature": 0, **fields}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120, trust_env=False)
    return reply.raise_for_status().json()


def _check_requests(url: str) -> Iterator[tuple[str, float, float]]:
    lengths = [30, 35, 60]
    parts = {f"{s} s of audio": _audio(clip) for s, clip in zip(lengths, make_clips(lengths), strict=True)}
    parts["prompt embeddings"] = {"type": "prompt_embeds", "data": _embeddings(40)}
    parts["audio embeddings"] = {"type": "audio_embeds", "audio_embeds": _embeddings(70)}
    with ThreadPoolExecutor(len(parts)) as pool:
        plain = list(pool.map(lambda part: _ask(url, part), parts.values()))
        penalised = list(pool.map(lambda part: _ask(url, part, repetition_penalty=5), parts.values()))
    for seconds, reply in zip(lengths, plain, strict=False):
        heard = reply["usage"]["prompt_tokens_details"]["audio_tokens"] / _AUDIO_TOKENS_PER_SECOND
        yield f"seconds unheard of {seconds}", abs(seconds - heard), 0
    for name, before, after in zip(parts, plain, penalised, strict=True):
        yield f"tokens missing, penalty on {name}", _TOKENS - after["usage"]["completion_tokens"], 0
        is_same = before["choices"][0]["message"] == after["choices"][0]["message"]
        yield f"penalty ignored on {name}", float(is_same), 0


def check_server(device: str) -> Iterator[tuple[str, float, float]]:
    """What was checked, its error and its limit."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocab_size = save_tokenizer(folder).get_vocab_size()
        assert vocab_size <= config_of(_MODEL, small=True)["text_config"]["vocab_size"]
        save_config(_MODEL, folder, small=True)
        save_weights(folder)
        command = [sys.executable, "-m", "stapes", "serve", name, "--device", device, *_FLAGS.split()]
        command += ["--data-dir", str(folder / "data")]
        with run_server(Launch(command, device), folder / "server.log") as server:
            yield from _check_requests(server.url)
