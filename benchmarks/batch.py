"""`stapes batch` beside the plain engine, on the same cores: python -m benchmarks.batch MANIFEST"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stapes.audio.manifest import load_manifest
from stapes.bench.scoring import error_rate


def timed(*arguments: object) -> tuple[float, str]:
    start = time.monotonic()
    run = subprocess.run(
        [sys.executable, "-m", "stapes", *map(str, arguments)], capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(run.stderr)
    return time.monotonic() - start, run.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to stapes batch.")
    parser.add_argument("manifest", type=Path, help="of English recordings")
    parser.add_argument("--model", default="openai/whisper-small")
    arguments, batch_flags = parser.parse_known_args()
    clips, flags = load_manifest(arguments.manifest), ["--model", arguments.model, "--language", "en"]

    plain_seconds, printed = timed("transcribe", *(clip.audio for clip in clips), *flags)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.jsonl")
        batch_seconds, _ = timed("batch", arguments.manifest, "-o", output, *flags, *batch_flags)
        rows = [json.loads(line) for line in output.read_bytes().splitlines()]

    audio = sum(row["duration"] for row in rows)
    print("| Command | Seconds, start-up included | RTFx | Share of the plain engine's | WER % |")
    print("|---|---:|---:|---:|---:|")
    for name, seconds, texts in (
        ("stapes transcribe", plain_seconds, printed.splitlines()),
        ("stapes batch", batch_seconds, [row["text"] for row in rows]),
    ):
        share, errors = plain_seconds / seconds, error_rate(clips, texts)
        print(f"| `{name}` | {seconds:.1f} | {audio / seconds:.1f} | {share:.0%} | {errors:.2f} |")


if __name__ == "__main__":
    main()
