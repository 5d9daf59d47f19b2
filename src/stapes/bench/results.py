"""Saving a run's result and its plots."""

import importlib.util
import json
import logging
import os
import secrets
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from stapes.bench.load import Run
from stapes.bench.metrics import DETAILS
from stapes.errors import StapesError, missing_extra
from stapes.utils.files import check_writable, replacing

log = logging.getLogger(__name__)

# The version of the keys that vLLM does not have. Raise it when one changes its meaning.
FORMAT_VERSION = 1
_MAX_LABEL_LENGTH = 40  # in a file's name


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Which files to write, and where."""

    result: bool = False
    append: bool = False
    detailed: bool = False
    timeline: bool = False
    dataset_stats: bool = False
    thresholds_ms: tuple[float, ...] = (25, 50)
    folder: Path = Path()
    filename: str | None = None

    def prepare(self, dataset: str) -> None:
        """Check before the run that its files can be written."""
        plots = self.timeline or self.dataset_stats
        if plots and not importlib.util.find_spec("matplotlib"):
            raise missing_extra("a plot", "bench")
        if not (self.result or plots):
            return
        path = self.folder / (self.filename or "result.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StapesError(f"the result cannot be saved as {path}: {error.strerror}") from None
        if self.filename and path.exists() and os.path.exists(dataset) and path.samefile(dataset):
            raise StapesError(f"the result cannot be saved as {path}, which is the data set")
        check_writable(path if self.filename else self.folder / f"{secrets.token_hex(8)}.json")

    def save(self, result: dict[str, Any], metadata: dict[str, str], run: Run) -> None:
        path = self.folder / (self.filename or _default_filename(result))
        try:
            if self.result:
                kept = {key: value for key, value in result.items() if self.detailed or key not in DETAILS}
                kept |= {f"metadata_{key}" if key in kept else key: value for key, value in metadata.items()}
                line = json.dumps(kept | {"stapes_format": FORMAT_VERSION}).encode()
                if self.append:
                    _append(path, line)
                else:
                    _write(path, line)
            if self.timeline or self.dataset_stats:
                self._plot(result, run, path)
        except OSError as error:
            raise StapesError(f"{error.filename or path} cannot be written: {error.strerror}") from None

    def _plot(self, result: dict[str, Any], run: Run, path: Path) -> None:
        from stapes.bench import plots

        stem = path.with_suffix("") if path.suffix in (".json", ".jsonl") else path
        if self.timeline:
            _write(Path(f"{stem}.timeline.html"), plots.timeline_page(run, self.thresholds_ms).encode())
        if self.dataset_stats:
            _write(Path(f"{stem}.dataset_stats.png"), plots.dataset_stats_png(run, result["output_lens"]))


def _write(path: Path, content: bytes) -> None:
    """Write a file, and keep an older one under a number, as `cp --backup=numbered` does.

    Scripts written for vLLM expect the new result under the name that they gave, so an existing file is not
    refused.
    """
    if path.is_file() and path.stat().st_size:
        names = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
        backup = next(name for name in names if not os.path.lexists(name))
        shutil.copy2(path, backup)
        log.info("Kept the earlier %s as %s", path, backup)
    with replacing(path) as file:
        file.write(content)
    log.info("Saved %s", path)


def _append(path: Path, line: bytes) -> None:
    with path.open("ab") as file:
        file.write(b"\n" + line if file.tell() else line)
    log.info("Saved %s", path)


def _default_filename(result: dict[str, Any]) -> str:
    rate = f"{result['request_rate']}qps"
    if strategy := result.get("ramp_up_strategy"):
        rate = f"ramp-up-{strategy}-{result['ramp_up_start_rps']:g}qps-{result['ramp_up_end_rps']:g}qps"
    clients = [f"concurrency{result['max_concurrency']}"] if result["max_concurrency"] else []
    parts = [
        (result["label"] or result["backend"])[:_MAX_LABEL_LENGTH],
        rate,
        *clients,
        Path(result["model_id"]).name,
        result["date"],
    ]
    return "-".join(parts).replace("/", "_") + ".json"
