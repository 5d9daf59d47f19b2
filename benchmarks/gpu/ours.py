"""The engine, without a server around it."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.models import make_clips, request_for, save_config
from stapes.engine.core import Engine
from stapes.engine.loader import load_engine
from stapes.engine.messages import Failure, Progress, Request
from stapes.settings import make_settings

_LOGPROB_TOLERANCES = {"float32": 1e-4, "auto": 2e-2}


def start(model: str, *, small: bool, **settings: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        save_config(model, Path(folder), small=small)
        return load_engine(make_settings(model=folder, load_format="dummy", **settings))[0]


def run_all(engine: Engine, requests: list[Request]) -> list[Progress]:
    """Each request's last report."""
    for id, request in enumerate(requests):
        engine.add(replace(request, id=id))
    last: dict[int, Progress] = {}
    while engine.busy:
        for report in engine.step():
            if isinstance(report, Failure):
                raise RuntimeError(report.reason)
            assert isinstance(report, Progress)
            last[report.id] = report
    return [last[id] for id in range(len(requests))]


def check_engine(model: str, device: str) -> Iterator[tuple[str, float, float]]:
    """The log probabilities of a small model, with graphs and overlapped steps, beside the CPU's."""
    clips = make_clips([0.4, 1.1, 0.7])
    requests = [replace(request_for(model, clip, 4 + 3 * i), alternatives=3) for i, clip in enumerate(clips)]
    sizes = {"small": True, "max_num_seqs": 4, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
    wanted = run_all(start(model, device="cpu", dtype="float32", **sizes), requests)
    for dtype, tolerance in _LOGPROB_TOLERANCES.items():
        found = run_all(start(model, device=device, dtype=dtype, **sizes), requests)
        errors = [0.0]
        for ours, exact in zip(found, wanted, strict=True):
            # In 16 bits a near tie may go the other way, and what follows it is then another text.
            same = [a == b for a, b in zip(ours.tokens, exact.tokens, strict=True)]
            count = same.index(False) + 1 if dtype != "float32" and not all(same) else len(same)
            own, others = (np.array(report.alternatives)[:count, :, 1] for report in (ours, exact))
            errors.append(np.abs(own - others).max() if dtype != "float32" or all(same) else np.inf)
        yield f"a small {model}, {dtype}", float(np.max(errors)), tolerance
