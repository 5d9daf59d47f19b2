"""Jobs while their server is killed again and again, and a long list: python -m benchmarks.job_kills"""

import argparse
import os
import random
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.audio import SAMPLE_RATE
from benchmarks.engines.engine import Launch
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.server import run_server
from benchmarks.traffic import JOBS, upload, wav
from stapes.engine.probe import probe_clips

_MAX_LIFE_SECONDS = 8
_UPLOAD_PIECES, _UPLOAD_SECONDS = 10, 0.3  # Uploads are slow, so that many kills strike one.


def recordings() -> list[bytes]:
    """Short clips, and two of several windows."""
    speech = [np.frombuffer(clip.pcm(30 * SAMPLE_RATE), np.float32) for clip in probe_clips()]
    return [*map(wav, speech * 2), wav(np.concatenate(speech * 4)), wav(np.concatenate(speech[::-1] * 3))]


def submit(http: httpx.Client, audio: bytes) -> str:
    case = upload("job", audio, JOBS)

    def slowly() -> Iterator[bytes]:
        size = -(-len(case.body) // _UPLOAD_PIECES)
        for start in range(0, len(case.body), size):
            time.sleep(_UPLOAD_SECONDS / _UPLOAD_PIECES)
            yield case.body[start : start + size]

    reply = http.post(JOBS, content=slowly(), headers={"content-type": case.content_type})
    return str(reply.raise_for_status().json()["id"])


def all_jobs(http: httpx.Client) -> list[dict[str, Any]]:
    pages = [http.get(JOBS, params={"limit": 1000}).json()]
    while pages[-1]["has_more"]:
        pages.append(http.get(JOBS, params={"limit": 1000, "after": pages[-1]["last_id"]}).json())
    return [job for page in pages for job in page["data"]]


def time_listing(http: httpx.Client, folder: Path, count: int) -> None:
    """Fill the store with copies of a finished job's row."""
    columns = "owner, status, model, model_name, filename, bytes, priority, reply, created_at"
    with closing(sqlite3.connect(folder / "jobs" / "jobs.sqlite")) as db, db:
        copy = f"INSERT INTO jobs (id, {columns}) SELECT ?, {columns} FROM jobs LIMIT 1"
        db.executemany(copy, ((f"job_{number:048x}",) for number in range(count)))
    for name, query in (("first", {}), ("middle", {"after": f"job_{count // 2:048x}"})):
        seconds = [http.get(JOBS, params=query).raise_for_status().elapsed.total_seconds() for _ in range(9)]
        print(f"With {count} jobs, the {name} page takes {1000 * np.median(seconds):.1f} ms")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--stored", type=int, default=100_000)
    arguments = parser.parse_args(argv)
    draws, audio, acknowledged, cut_uploads = random.Random(0), recordings(), {}, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch = Launch([str(EXECUTABLE), "serve", arguments.model, "--data-dir", name], "jobs")
        for life in range(1, arguments.kills + 1):
            with run_server(launch, folder / "log") as server, httpx.Client(base_url=server.url) as http:
                seconds = draws.uniform(0, _MAX_LIFE_SECONDS)
                (killer := threading.Timer(seconds, os.kill, [server.pid, signal.SIGKILL])).start()
                with suppress(httpx.TransportError):
                    while len(acknowledged) < arguments.jobs * life // arguments.kills:
                        cut_uploads += 1
                        index = draws.randrange(len(audio))
                        acknowledged[submit(http, audio[index])] = index
                        cut_uploads -= 1
                killer.join()
        with (
            run_server(launch, folder / "log") as server,
            httpx.Client(base_url=server.url, timeout=600) as http,
        ):
            while len(acknowledged) < arguments.jobs:
                acknowledged[submit(http, audio[0])] = 0
            while not all(job["finished_at"] for job in all_jobs(http)):
                time.sleep(0.5)
            fields = {"response_format": "verbose_json", "timestamp_granularities": "word"}
            wanted = [
                http.post("/v1/audio/transcriptions", files={"file": a}, data=fields).text for a in audio
            ]
            right = sum(
                http.get(f"{JOBS}/{id}/result", params=fields).text == wanted[index]
                for id, index in acknowledged.items()
            )
            listed = [job["id"] for job in all_jobs(http)]
            strays = set(os.listdir(folder / "jobs" / "audio")) - set(listed)
            print(f"{arguments.kills} kills, of which {cut_uploads} struck an upload")
            print(f"{right} of {len(acknowledged)} acknowledged jobs equal a plain request")
            print(f"{len(listed)} jobs are listed, and {len(strays)} files have no job")
            time_listing(http, folder, arguments.stored)
    return 0 if right == len(acknowledged) and len(set(listed)) == len(listed) and not strays else 1


if __name__ == "__main__":
    sys.exit(main())
