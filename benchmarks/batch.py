"""`stapes batch` beside the plain engine, on the same cores: python -m benchmarks.batch MANIFEST"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from stapes.audio.manifest import load_manifest
from stapes.bench.scoring import error_rate


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float  # with those of its child processes
    printed: str


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def timed(*arguments: object) -> Run:
    start, cpu_before = time.monotonic(), _cpu_of_children()
    run = subprocess.run(
        [sys.executable, "-m", "stapes", *map(str, arguments)], capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(run.stderr)
    return Run(time.monotonic() - start, _cpu_of_children() - cpu_before, run.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to stapes batch.")
    parser.add_argument("manifest", type=Path, help="of English recordings")
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--rounds", type=int, default=3, help="of each command; the median counts")
    arguments, batch_flags = parser.parse_known_args()
    clips, flags = load_manifest(arguments.manifest), ["--model", arguments.model, "--language", "en"]

    plain, batch = [], []
    for _ in range(arguments.rounds):  # They take turns, so that a change in the machine's load hits both.
        plain.append(timed("transcribe", *(clip.audio for clip in clips), *flags))
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "rows.jsonl")
            batch.append(timed("batch", arguments.manifest, "-o", output, *flags, *batch_flags))
            rows = [json.loads(line) for line in output.read_bytes().splitlines()]

    audio, plain_seconds = sum(row["duration"] for row in rows), median(run.seconds for run in plain)
    print(
        "| Command | Seconds, start-up included | CPU seconds | RTFx | Share of the plain engine's | WER % |"
    )
    print("|---|---:|---:|---:|---:|---:|")
    for name, runs, texts in (
        ("stapes transcribe", plain, plain[-1].printed.splitlines()),
        ("stapes batch", batch, [row["text"] for row in rows]),
    ):
        each = ", ".join(f"{run.seconds:.1f}" for run in runs)
        seconds, cpu = median(run.seconds for run in runs), median(run.cpu_seconds for run in runs)
        speed = f"{audio / seconds:.1f} | {plain_seconds / seconds:.1%}"
        print(f"| `{name}` | {each} | {cpu:.1f} | {speed} | {error_rate(clips, texts):.2f} |")


if __name__ == "__main__":
    main()
