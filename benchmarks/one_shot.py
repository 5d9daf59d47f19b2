"""One clip from a cold process, beside a faster-whisper script: python -m benchmarks.one_shot CLIP"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time

from benchmarks.engines.environment import WRAPPER_VARIABLES
from benchmarks.engines.faster_whisper import FasterWhisper
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.machine import describe_machine
from stapes.config.engine import DEFAULT_MODEL

_RUNS = 5


def run_timed(command: list[str], variables: dict[str, str]) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", help="English speech")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    peer = FasterWhisper(options.model, describe_machine())
    peer.prepare()
    ours = [str(EXECUTABLE), "transcribe", options.clip, "--model", options.model, "--language", "en"]
    runs: dict[str, list[tuple[float, str]]] = {}
    for _ in range(_RUNS):  # Alternating, so that a slow minute slows all of them.
        with tempfile.TemporaryDirectory() as cache:
            for name, command, variables in [
                ("`stapes transcribe`, the first time", ours, {"STAPES_CACHE": cache}),
                ("`stapes transcribe`", ours, {"STAPES_CACHE": cache}),
                ("A faster-whisper script", peer.script(options.clip), WRAPPER_VARIABLES),
            ]:
                runs.setdefault(name, []).append(run_timed(command, variables))
    print("| Command | Median seconds | Range | Text |\n|---|---:|---:|---|")
    for name, results in runs.items():
        seconds = sorted(each for each, _ in results)
        spread = f"{seconds[0]:.1f} to {seconds[-1]:.1f}"
        print(f"| {name} | {statistics.median(seconds):.2f} | {spread} | {results[0][1]} |")


if __name__ == "__main__":
    main()
