"""One server under several kinds of work at once: python -m benchmarks.sharing CLIPS LONG

CLIPS and LONG are manifests of short clips and of long recordings.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.engines.engine import Launch
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.live import speak
from benchmarks.server import run_server
from stapes.audio.manifest import Clip, load_manifest
from stapes.bench.samples import Sample

_LONG_FILES, _LIVE_SECONDS, _CLIENTS = 4, 20, 8


@contextmanager
def serving(model: str, *flags: str) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(EXECUTABLE), "serve", model, "--data-dir", folder, *flags]
        with (
            run_server(Launch(command, "sharing"), Path(folder) / "log") as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
        ):
            yield http


def transcribe(http: httpx.Client, clip: Clip, model: str = "") -> str:
    files, fields = {"file": clip.audio.read_bytes()}, {"language": "en", "model": model}
    return str(
        http.post("/v1/audio/transcriptions", files=files, data=fields).raise_for_status().json()["text"]
    )


def median_seconds(http: httpx.Client, clips: Sequence[Clip]) -> float:
    times = []
    for clip in clips:
        start = time.perf_counter()
        transcribe(http, clip)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def beside_long_files(http: httpx.Client, clips: Sequence[Clip], long: Sequence[Clip]) -> None:
    alone = median_seconds(http, clips)
    async with httpx.AsyncClient(base_url=http.base_url, timeout=None, trust_env=False) as uploader:
        uploads = [
            asyncio.create_task(
                uploader.post("/v1/audio/transcriptions", files={"file": clip.audio.read_bytes()})
            )
            for clip in itertools.islice(itertools.cycle(long), _LONG_FILES)
        ]
        await asyncio.sleep(1)
        beside = await asyncio.to_thread(median_seconds, http, clips)
        samples = [Sample.from_clip(clip, as_wav=True).truncated(_LIVE_SECONDS) for clip in long[:2]]
        run = await asyncio.to_thread(speak, str(http.base_url), samples, 2)
        running = sum(upload.cancel() for upload in uploads)
        await asyncio.gather(*uploads, return_exceptions=True)
    delay = statistics.median(delay for outcome in run.answered for delay in outcome.word_delays)
    print(
        f"A clip takes {alone:.2f} s alone, and {beside:.2f} s beside long files: {beside / alone:.2f} times"
    )
    print(f"{len(run.answered)} of 2 live sessions ran, with a median delay of {delay:.2f} s")
    print(f"{running} of {_LONG_FILES} long files were still running at the end")


def timed(http: httpx.Client, work: Sequence[tuple[Clip, str]]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as clients:
        texts = list(clients.map(lambda each: transcribe(http, *each), work))
    return time.perf_counter() - start, texts


def two_models(http: httpx.Client, clips: Sequence[Clip], models: Sequence[str]) -> None:
    in_turn = [timed(http, [(clip, model) for clip in clips]) for model in models]
    seconds, texts = timed(http, [(clip, model) for clip in clips for model in models])
    same = sum(a == b for i, (_, own) in enumerate(in_turn) for a, b in zip(own, texts[i::2], strict=True))
    ratio = sum(each[0] for each in in_turn) / seconds
    print(
        f"Two models at once have {ratio:.2f} of their throughput in turn; {same} of {len(texts)} texts agree"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("long", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--extra-model", default="openai/whisper-small")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    clips, long = list(load_manifest(arguments.clips)), list(load_manifest(arguments.long))
    models = arguments.model, arguments.extra_model
    with (
        serving(arguments.model, "--extra-models", arguments.extra_model) as http,
        serving(arguments.model, "--scheduling-policy", "fcfs") as plain,
    ):
        timed(http, [(clips[0], model) for model in models])
        transcribe(plain, clips[0])
        for _ in range(arguments.rounds):
            asyncio.run(beside_long_files(http, clips, long))
            (without, _), (with_priorities, _) = (timed(each, [(long[0], "")]) for each in (plain, http))
            print(f"A long file alone has {without / with_priorities:.2f} of its speed without priorities")
            two_models(http, clips, models)


if __name__ == "__main__":
    main()
