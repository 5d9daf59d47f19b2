"""Time the refusal past each limit, on a server whose memory is capped: python -m benchmarks.limits"""

import argparse
import asyncio
import base64
import io
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.engines.engine import Launch
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.server import Server, run_server
from benchmarks.traffic import Case, conversation, json_body, silent_flac, upload
from stapes.config.limits import RequestLimits

# Of each process of the server. A limit that acts too late then shows as a failed allocation.
_CAP_BYTES = 2 << 30
# Under this cap, the default would refuse the largest JSON body before its own limit does.
_ROOM_FOR_JSON = ("--max-buffer-bytes", "1G")
# A refusal that takes longer has done work that its limit should have prevented.
_MAX_REFUSAL_SECONDS = 2
_CHUNK_BYTES = 1 << 20
_DEFAULTS = RequestLimits()


class Probe:
    def __init__(self, server: Server) -> None:
        address = urlsplit(server.url)
        self._address = address.hostname, address.port

    async def _open(self, route: str, headers: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(*self._address)
        writer.write(f"POST {route} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode())
        return reader, writer

    async def send(self, case: Case, pieces: Iterable[bytes] | None = None) -> tuple[str, float]:
        """The reply, and the time from the body's last byte to it. The body states no length."""
        reader, writer = await self._open(
            case.route, f"Content-Type: {case.content_type}\r\nTransfer-Encoding: chunked"
        )
        for piece in chain(_slices(case.body), [b""]) if pieces is None else pieces:
            writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            await writer.drain()
        start = time.perf_counter()
        reply = await reader.readuntil(b"}}")
        writer.close()
        return reply.decode(), time.perf_counter() - start

    async def crowded(self, requests: int, held: bytes, case: Case) -> tuple[str, float]:
        """The reply to `case`, while other requests have sent `held` and wait."""
        others = []
        for _ in range(requests):
            others.append((await self._open("/tokenize", f"Content-Length: {len(held) + 1}"))[1])
            others[-1].write(held)
            await others[-1].drain()
        await asyncio.sleep(1)
        try:
            return await self.send(case)
        finally:
            for other in others:
                other.close()
            await asyncio.sleep(1)

    async def stalled(self) -> tuple[str, float]:
        reply, seconds = await self.send(json_body("", b""), [b" "])
        return reply, seconds - _DEFAULTS.stall_timeout


def _slices(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def _just_past(limit: float, opening: bytes) -> Iterator[bytes]:
    return chain([opening], repeat(b"a" * _CHUNK_BYTES, int(limit) // _CHUNK_BYTES), [b"a" * 1000])


def _endless_tensor() -> str:
    import torch

    torch.save(torch.ones(1).expand(10**9, 128), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


async def measure(server: Server) -> bool:
    """Print each refusal, and say whether all were quick, named their flag and left the server working."""
    probe, form, clip = Probe(server), upload("", b"<file>"), conversation(silent_flac(1))["messages"]
    chat = {"messages": [{"role": "user", "content": "a"}]}
    trials = {
        "--max-upload-bytes": probe.send(
            form, _just_past(_DEFAULTS.max_upload_bytes, form.body.partition(b"<file>")[0])
        ),
        "--max-audio-seconds": probe.send(upload("", silent_flac(int(_DEFAULTS.max_audio_seconds) + 600))),
        "--max-json-bytes": probe.send(
            json_body("", b""), _just_past(_DEFAULTS.max_json_bytes, b'{"data": "')
        ),
        "--max-json-depth": probe.send(json_body("", b"[" * 10**6)),
        "--max-json-values": probe.send(json_body("", {"stop": [[]] * 10**6})),
        "--max-text-length": probe.send(json_body("", {"stop": "a" * 10**8})),
        "--limit-mm-per-prompt": probe.send(json_body("", {"messages": clip * 1000})),
        "--max-tensor-bytes": probe.send(
            json_body("", {"prompt_embeds": _endless_tensor()}, "/v1/completions")
        ),
        "--max-choices": probe.send(json_body("", {"prompt": ["a"] * 1025}, "/v1/completions")),
        "--max-stop-strings": probe.send(json_body("", chat | {"stop": ["a"] * 10**5})),
        "--max-bad-words": probe.send(json_body("", chat | {"bad_words": [*map(str, range(10**5))]})),
        "--max-bad-word-tokens": probe.send(json_body("", chat | {"bad_words": ["ab " * 10**5]})),
        "--max-biased-tokens": probe.send(
            json_body("", chat | {"logit_bias": dict.fromkeys(range(10**5), 1)})
        ),
        "--max-num-queued-reqs": probe.crowded(int(_DEFAULTS.max_num_queued_reqs), b"", json_body("", chat)),
        "--max-buffer-bytes": probe.crowded(4, b" " * (80 << 20), json_body("", b" " * (30 << 20))),
        "--stall-timeout": probe.stalled(),
    }
    passed = True
    print("| Limit | Status | Seconds |\n|---|---|---:|")
    for flag, trial in trials.items():
        reply, seconds = await trial
        message = json.loads(reply.partition("\r\n\r\n")[2])["error"]["message"]
        if flag not in message or seconds >= _MAX_REFUSAL_SECONDS:
            passed = False
        row = f"| {flag} | {reply.split()[1]} | {seconds:.2f} |"
        print(row if flag in message else f"{row} {message}", flush=True)
    reply, _ = await probe.send(json_body("", chat | {"max_tokens": 1}))
    return passed and reply.startswith("HTTP/1.1 200")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an audio language model; a small one with random weights will do")
    serve = [
        str(EXECUTABLE),
        "serve",
        parser.parse_args().model,
        "--quantization",
        "int8",
        "--enable-prompt-embeds",
    ]
    capped = ["sh", "-c", f'ulimit -d {_CAP_BYTES >> 10}; exec "$@"', "sh", *serve, *_ROOM_FOR_JSON]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        tempfile.TemporaryDirectory() as folder,
        run_server(Launch(capped, "capped"), Path(folder, "log")) as server,
    ):
        passed = asyncio.run(measure(server))
    print(f"Cap per process: {_CAP_BYTES / 1e9:.1f} GB. Peak of all: {server.memory.rss / 1e9:.2f} GB")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
