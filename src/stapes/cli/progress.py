"""Progress on standard error: a bar on a terminal, and a line per file in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich import progress
from rich.console import Console


class Progress:
    """Counts finished files and seconds of audio. Use it as a context manager."""

    def __init__(self, files: int) -> None:
        self._files = files
        self._finished = 0
        self._audio_seconds = 0.0
        self._start = time.monotonic()
        self._interactive = sys.stderr.isatty()
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not self._interactive,
        )
        self._task = self._bar.add_task(self._status(), total=files)

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        """Show the bar and start the clock. Until then, the terminal is free for a download's own bar."""
        self._start = time.monotonic()
        self._bar.start()

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
            print(self._status(), file=sys.stderr)

    def advance(self, seconds: float, duration: float) -> None:
        """Count `seconds` more of a recording that lasts `duration`."""
        self._audio_seconds += seconds
        self._bar.update(
            self._task, advance=seconds / duration if duration else 1, description=self._status()
        )

    @contextmanager
    def between_files(self, finished: int = 1) -> Iterator[None]:
        """Count files as finished, and take the bar away while their results are printed."""
        self._finished += finished
        if not self._interactive:
            yield
            print(self._status(), file=sys.stderr)
            return
        self._bar.stop()
        try:
            yield
        finally:
            self._bar.start()

    def _status(self) -> str:
        elapsed = time.monotonic() - self._start
        return (
            f"{self._finished}/{self._files} files, {self._audio_seconds:.1f} s of audio in {elapsed:.1f} s"
        )
