"""The engine, without a server around it."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.models import is_parakeet, is_whisper, make_clips, request_for, save_config, save_weights
from stapes.config.engine import EngineSettings
from stapes.engine.messages import AudioRequest, EngineOutput, Failure, GenerateRequest
from stapes.engine.startup.loader import load_engine
from stapes.engine.stepper import Stepper

LOGPROB_TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def start(model: str, *, small: bool, **settings: Any) -> Stepper:
    with tempfile.TemporaryDirectory() as folder:
        save_config(model, Path(folder), small=small)
        if small:
            save_weights(Path(folder))
        settings |= {
            "load_format": "auto" if small else "dummy",
            "fold": "on" if is_whisper(model) else "auto",
        }
        return load_engine(EngineSettings(model=folder, **settings))[0]


def run_all(engine: Stepper, requests: Sequence[GenerateRequest | AudioRequest]) -> list[EngineOutput]:
    """Each request's last report."""
    for id, request in enumerate(requests):
        engine.add(replace(request, id=id))
    last: dict[int, EngineOutput] = {}
    while engine.busy:
        for report in engine.step():
            if isinstance(report, Failure):
                raise RuntimeError(report.reason)
            assert isinstance(report, EngineOutput)
            last[report.id] = report
    return [last[id] for id in range(len(requests))]


def small_answers(model: str, device: str, dtype: str) -> list[EngineOutput]:
    clips = make_clips([0.4, 1.1, 0.7])
    requests = [request_for(model, clip, 4 + 3 * i) for i, clip in enumerate(clips)]
    if not is_parakeet(model):
        requests = [replace(request, top_logprobs=3) for request in requests]
    sizes = {"max_num_seqs": 4, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
    return run_all(start(model, small=True, device=device, dtype=dtype, **sizes), requests)


def _logprobs(report: EngineOutput) -> NDArray[np.float64]:
    return np.array(report.top_logprobs)[:, :, 1] if report.top_logprobs else np.array(report.logprobs)


def logprob_error(found: list[EngineOutput], wanted: list[EngineOutput]) -> float:
    """A near tie may go the other way, and what follows it is then another text."""
    errors = []
    for own, exact in zip(found, wanted, strict=True):
        same = [a == b for a, b in zip(own.tokens, exact.tokens, strict=True)]
        count = [*same, False].index(False) + 1
        ours, theirs = (_logprobs(report)[:count] for report in (own, exact))
        errors.append(np.abs(ours - theirs).max())
    return float(np.max(errors))


def check_engine(model: str, device: str) -> Iterator[tuple[str, float, float]]:
    """The log probabilities of a small model, with graphs and overlapped steps, beside the CPU's."""
    wanted = small_answers(model, "cpu", "float32")
    for dtype, tolerance in LOGPROB_TOLERANCES.items():
        yield (
            f"a small {model}, {dtype}",
            logprob_error(small_answers(model, device, dtype), wanted),
            tolerance,
        )
