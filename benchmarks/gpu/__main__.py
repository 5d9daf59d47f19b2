"""Parity, then throughput beside transformers with torch.compile: PYTHONPATH=src python -m benchmarks.gpu"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import numpy as np
import torch

from benchmarks.gpu import ours
from benchmarks.gpu.kernel_parity import check_kernels
from benchmarks.gpu.models import Clip, is_parakeet, make_clips, request_for, tokens_for
from benchmarks.gpu.real_text import check_text

MODELS = ("whisper-large-v3", "whisper-large-v3-turbo", "qwen2-audio", "parakeet")
PARITY_MODELS = ("whisper-large-v3", "qwen2-audio", "parakeet")
PARTS = ("parity", "text", "server", *MODELS)


def passes(checks: Iterable[tuple[str, float, float]]) -> bool:
    print("| Check | Error | Limit | |\n|---|---:|---:|---|")
    passed = True
    for name, error, limit in checks:
        passed = passed and error <= limit
        print(f"| {name} | {error:.1e} | {limit:.1e} | {'ok' if error <= limit else 'FAILED'} |", flush=True)
    return passed


def check_parity(device: str) -> bool:
    engines = (ours.check_engine(model, device) for model in PARITY_MODELS)
    return passes(chain(check_kernels(torch.device(device)), *engines))


def times_real_time(run: Callable[[list[Clip]], object], clips: list[Clip]) -> float:
    """The better of two passes, after one in which everything is compiled."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        run(clips)
        seconds.append(time.perf_counter() - start)
    return sum(map(len, clips)) / 16000 / min(seconds[1:])


def time_ours(
    model: str, workloads: dict[str, list[Clip]], arguments: argparse.Namespace
) -> dict[str, list[float]]:
    """With folding and without. Real weights must pass the self-check to have it."""
    engine = ours.start(model, small=arguments.small, device=arguments.device, enable_prefix_caching=False)

    def run(fold: bool, clips: list[Clip]) -> None:
        ours.run_all(engine, [request_for(model, clip, tokens_for([clip]), fold=fold) for clip in clips])

    return {
        name: [times_real_time(partial(run, fold), clips) for fold in (True, False)]
        for name, clips in workloads.items()
    }


def compare(model: str, arguments: argparse.Namespace) -> None:
    from benchmarks.gpu.baseline import Baseline, ParakeetBaseline

    # About as LibriSpeech's test sets have them: 7 s on average.
    lengths = np.random.default_rng(0).lognormal(1.8, 0.6, arguments.clips).clip(1, 30).tolist()
    workloads = {"clips": make_clips(lengths), "30 s windows": make_clips([30] * arguments.clips)}
    rates = time_ours(model, workloads, arguments)
    print(f"{model}, before the baseline: {rates}", file=sys.stderr, flush=True)
    ours.free_memory()
    baseline = (ParakeetBaseline if is_parakeet(model) else Baseline)(
        model, arguments.device, arguments.batch, small=arguments.small, compiles=not arguments.eager_baseline
    )
    for name, (own, unfolded) in rates.items():
        theirs = times_real_time(baseline.run_all, workloads[name])
        print(
            f"| {model} | {name} | {own:.0f} | {unfolded:.0f} | {theirs:.0f} | {own / theirs:.2f} |",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--checkpoint", default="openai/whisper-tiny", help="the Whisper model for `text`")
    parser.add_argument("--arrays", help="an .npz of English clips at 16 kHz for `text` (default: synthetic)")
    parser.add_argument("--clips", type=int, default=512, help="a multiple of --batch")
    parser.add_argument("--batch", type=int, default=64, help="the baseline's")
    parser.add_argument("--small", action="store_true", help="small shapes, to try the command out")
    parser.add_argument("--eager-baseline", action="store_true", help="leave out its torch.compile")
    arguments = parser.parse_args()
    if arguments.clips % arguments.batch:
        parser.error("--clips must be a multiple of --batch")
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU")
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    if "parity" in arguments.only and not check_parity(arguments.device):
        return 1
    if "text" in arguments.only:
        clips = list(np.load(arguments.arrays).values()) if arguments.arrays else make_clips([3, 8, 15, 30])
        if not passes(check_text(arguments.checkpoint, clips, arguments.device)):
            return 1
    if "server" in arguments.only:
        from benchmarks.gpu.whole_server import check_server

        if not passes(check_server(arguments.device)):
            return 1
    if set(MODELS).isdisjoint(arguments.only):
        return 0
    print(f"\nTimes real time, on random weights: {arguments.clips} recordings at once\n")
    print(f"| Model | Audio | Stapes | Without folding | transformers, {arguments.batch} at once | Ratio |")
    print("|---|---|---:|---:|---:|---:|")
    for model in (name for name in MODELS if name in arguments.only):
        torch.compiler.reset()
        ours.free_memory()
        compare(model, arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
