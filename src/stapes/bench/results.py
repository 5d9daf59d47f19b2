"""The files that a run leaves."""

import importlib.util
import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stapes.bench.figures import DETAILS
from stapes.bench.load import Run
from stapes.errors import StapesError, missing_extra

log = logging.getLogger(__name__)

# Of the keys that vLLM does not have. Raise it when one changes its meaning.
FORMAT_VERSION = 1
_LONGEST_LABEL = 40  # in a file's name


@dataclass(frozen=True, kw_only=True)
class Saving:
    result: bool = False
    append: bool = False
    detailed: bool = False
    timeline: bool = False
    dataset_stats: bool = False
    thresholds_ms: tuple[float, ...] = (25, 50)
    folder: Path = Path()
    filename: str | None = None

    def prepare(self) -> None:
        """What would fail after the run fails now."""
        plots = self.timeline or self.dataset_stats
        if plots and not importlib.util.find_spec("matplotlib"):
            raise missing_extra("a plot", "bench")
        if not (self.result or plots):
            return
        path = self.folder / (self.filename or "result.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            if self.filename and path.exists():
                path.open("a").close()
        except OSError as error:
            raise StapesError(f"the result cannot be saved as {path}: {error.strerror}") from None

    def save(self, result: dict[str, Any], metadata: dict[str, str], run: Run) -> None:
        path = self.folder / (self.filename or _usual_name(result))
        try:
            if self.result:
                kept = {key: value for key, value in result.items() if self.detailed or key not in DETAILS}
                kept |= {f"metadata_{key}" if key in kept else key: value for key, value in metadata.items()}
                with path.open("a" if self.append else "w", encoding="utf-8") as file:
                    file.write(
                        "\n" * bool(file.tell()) + json.dumps(kept | {"stapes_format": FORMAT_VERSION})
                    )
                log.info("Saved %s", path)
            if self.timeline or self.dataset_stats:
                self._plot(result, run, path)
        except OSError as error:
            raise StapesError(f"{error.filename or path} cannot be written: {error.strerror}") from None

    def _plot(self, result: dict[str, Any], run: Run, path: Path) -> None:
        from stapes.bench import plots

        stem = path.with_suffix("") if path.suffix in (".json", ".jsonl") else path
        if self.timeline:
            plots.save_timeline(run, self.thresholds_ms, page := Path(f"{stem}.timeline.html"))
            log.info("Saved %s", page)
        if self.dataset_stats:
            plots.save_dataset_stats(run, result["output_lens"], picture := Path(f"{stem}.dataset_stats.png"))
            log.info("Saved %s", picture)


def _usual_name(result: dict[str, Any]) -> str:
    rate = f"{result['request_rate']}qps"
    if strategy := result.get("ramp_up_strategy"):
        rate = f"ramp-up-{strategy}-{result['ramp_up_start_rps']:g}qps-{result['ramp_up_end_rps']:g}qps"
    clients = [f"concurrency{result['max_concurrency']}"] * bool(result["max_concurrency"])
    parts = [
        (result["label"] or result["backend"])[:_LONGEST_LABEL],
        rate,
        *clients,
        Path(result["model_id"]).name,
        result["date"],
    ]
    return "-".join(parts).replace("/", "_") + ".json"
