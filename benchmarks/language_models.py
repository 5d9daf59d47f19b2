"""Throughput of Qwen3-ASR-0.6B and Fun-ASR-Nano on random weights: python -m benchmarks.language_models"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.engines.environment import WRAPPER_VARIABLES
from benchmarks.engines.vllm import Vllm
from benchmarks.machine import describe_machine
from benchmarks.stand_ins import PROMPTS, save_stand_in
from stapes.audio.manifest import load_manifest

# On Fun-ASR-Nano, vLLM goes on from the embeddings that funasr leaves, and is charged funasr's time for them.
ENGINES = {"qwen3-asr": ("stapes", "transformers", "vllm"), "fun-asr": ("stapes", "funasr", "vllm")}
TOKENS = 28  # for each clip, since random weights never stop by themselves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=Path("../shared/speech/librispeech/clips32.jsonl"))
    parser.add_argument("--models", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--without", nargs="+", default=[], metavar="ENGINE", help="engines to leave out")
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N clips")
    arguments = parser.parse_args()
    clips = load_manifest(arguments.manifest)[: arguments.limit]
    vllm = Vllm("", describe_machine())
    if "vllm" not in arguments.without:
        vllm.prepare()

    print("| Model | Engine | RTFx |\n|---|---|---:|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            save_stand_in(model, Path(folder))
            job = {
                "model": model,
                "folder": folder,
                "prompt": PROMPTS[model],
                "tokens": TOKENS,
                "dtype": vllm.dtype,
            }
            job |= {"clips": [str(clip.audio) for clip in clips], "seconds": {}, "encoder_seconds": 0}
            (path := Path(folder, "job.json")).write_text(json.dumps(job))
            for engine in (name for name in ENGINES[model] if name not in arguments.without):
                python, variables = (
                    (vllm.python, vllm.variables) if engine == "vllm" else (sys.executable, {})
                )
                command = [python, "-m", "benchmarks.wrappers.generate", engine, str(path)]
                failed = subprocess.call(
                    command, env=os.environ | WRAPPER_VARIABLES | variables, stdout=sys.stderr
                )
                seconds = None if failed else json.loads(path.read_text())["seconds"][engine]
                rate = f"{sum(clip.duration for clip in clips) / seconds:.1f}" if seconds else "failed"
                print(f"| {model} | {engine} | {rate} |", flush=True)


if __name__ == "__main__":
    main()
