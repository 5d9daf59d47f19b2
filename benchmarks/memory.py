"""Peak memory of a process and its descendants."""

import contextlib
import threading
from typing import Self

import psutil

# The sampler shares its cores with the engine that it measures, so it does the cheap thing often
# (reading a counter) and the costly things rarely (listing processes, walking page tables for PSS).
SAMPLE_SECONDS = 0.1
SAMPLES_PER_LISTING = 10
PSS_GROWTH = 1.03  # PSS is read again once RSS has grown by this factor


class PeakMemory:
    """Samples in a thread while the `with` block runs. Figures are bytes, summed over the tree."""

    def __init__(self, pid: int) -> None:
        self.rss = 0
        self.pss = 0  # shared pages counted once; stays 0 where the system does not report it
        self._rss_at_last_pss = 0
        self._root = psutil.Process(pid)
        self._tree = [self._root]
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_finished, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._thread.join()
        self._list_tree()
        self._sample_rss()
        self._sample_pss()

    def _sample_until_finished(self) -> None:
        while not self._finished.is_set():
            self._list_tree()
            for _ in range(SAMPLES_PER_LISTING):
                rss = self._sample_rss()
                if self._finished.wait(SAMPLE_SECONDS):
                    return
            if rss > self._rss_at_last_pss * PSS_GROWTH:
                self._rss_at_last_pss = rss
                self._sample_pss()

    def _list_tree(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._tree = [self._root, *self._root.children(recursive=True)]

    def _sample_rss(self) -> int:
        total = 0
        for process in self._tree:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        self.rss = max(self.rss, total)
        return total

    def _sample_pss(self) -> None:
        total = 0
        for process in self._tree:
            with contextlib.suppress(psutil.Error):
                total += getattr(process.memory_full_info(), "pss", 0)
        self.pss = max(self.pss, total)
