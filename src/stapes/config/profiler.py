"""`--profiler-config`, with vLLM's keys."""

import json
import logging
import os
import tempfile
from dataclasses import dataclass, fields
from typing import Any

from stapes.errors import StartupError, suggestion

log = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("ignore_frontend", "torch_profiler_dump_cuda_time_total")


@dataclass(frozen=True)
class ProfilerSettings:
    torch_profiler_dir: str = ""
    torch_profiler_record_shapes: bool = False
    torch_profiler_with_flops: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_with_stack: bool = True
    torch_profiler_use_gzip: bool = True
    delay_iterations: int = 0  # steps before recording begins
    max_iterations: int = 0  # 0 for no limit


def read_profiler_config(value: Any) -> ProfilerSettings:
    try:
        given = dict(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise StartupError(f"profiler_config must be a JSON object, not {value!r}") from None
    if (kind := given.pop("profiler", "torch")) != "torch":
        raise StartupError(f'profiler_config takes only "profiler": "torch", not {kind!r}')
    for name in _WITHOUT_EFFECT:
        if given.pop(name, None) is not None:
            log.info(
                "profiler_config's %s has no effect: only the engine is profiled, with its table",
                name,
            )
    kinds = {field.name: type(field.default) for field in fields(ProfilerSettings)}
    for name, item in given.items():
        if name not in kinds:
            raise StartupError(f"profiler_config has no key {name!r}{suggestion(name, kinds)}")
        if type(item) is not kinds[name] or (isinstance(item, int) and item < 0):
            wanted = {str: "a folder", bool: "true or false"}.get(kinds[name], "a whole number")
            raise StartupError(f"profiler_config's {name} must be {wanted}, not {item!r}")
    if not given.get("torch_profiler_dir") or "://" in given["torch_profiler_dir"]:
        raise StartupError("profiler_config needs a local folder as its torch_profiler_dir")
    folder = os.path.abspath(os.path.expanduser(given["torch_profiler_dir"]))
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"traces cannot be written to {folder}: {error.strerror}") from None
    return ProfilerSettings(**given | {"torch_profiler_dir": folder})
