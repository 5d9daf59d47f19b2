"""Padding folding: which of a window's encoder rows to compute.

Attention has learned to rest its weight on the padding after a clip, so the padding cannot be cut off.
But neighbouring padding rows are nearly alike. One row can stand for a run of them, if the logarithm of
the run's length is added to its score wherever it is a key. The rows of a pause fold in the same way.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stapes.models.prompt import Pauses

ROW_SAMPLES = 320  # per encoder row: two mel frames of 10 ms
# The padding never starts before this row, so that constant padding has all of it.
MIN_OWN_ROWS = 100

# Larger values keep the result closer to the exact model's, and cost more rows. A change to any constant here
# needs a new NUMERICS_VERSION, or for the last two a new FORMAT_VERSION in engine/startup/padding_check.py.
_MARGIN_ROWS = 25  # kept after the audio, 0.5 s
_LAST_ROWS = 4  # kept in full at the end of the window
_RUNS = 96  # that the rest of the padding is folded into
_BOUNDARY_EXPONENT = 1.75  # 1 would give runs of equal length.
_GOLDEN_RATIO_STEP = 0.618034  # The fractions of its multiples are spread evenly.
_CONSTANT_RUNS = 60  # Constant padding picks its rows with more care, and so needs fewer.
# One row of a pause stands for so many. It reads five of their six frames, so little sound goes unheard.
_PAUSE_RUN = 3


def spread_offsets(count: int) -> NDArray[np.float64]:
    """Numbers between 0 and 1, of which any few in a row lie far apart."""
    return (0.5 + np.arange(count) * _GOLDEN_RATIO_STEP) % 1


class RowPlan(NamedTuple):
    """The rows to compute for a clip: first its own, which cover its audio and the margin, then stand-ins."""

    rows: NDArray[np.int64]
    weights: NDArray[np.int64]  # the number of rows that each stands for
    num_own: int
    padding_start: int  # the first row that the stand-ins cover

    def key_bias(self) -> NDArray[np.float32]:
        return np.log(self.weights).astype(np.float32)

    def index_of_rows(self) -> NDArray[np.int64]:
        """For each row before the padding, the index of the computed one that stands for it."""
        return np.repeat(np.arange(self.num_own), self.weights[: self.num_own])


@lru_cache(maxsize=256)  # A request needs its plan several times. No caller changes the arrays.
def plan_rows(audio_rows: int, window: int, pauses: Pauses | None = None) -> RowPlan:
    start = min(max(audio_rows + _MARGIN_ROWS, MIN_OWN_ROWS), window)
    begins_run = np.ones(start, bool)
    for first, stop in pauses or ():
        # Row 0 stays by itself, as the convolutions need it.
        pause = begins_run[max(-(-first // ROW_SAMPLES), 1) : max(stop // ROW_SAMPLES, 0)]
        pause[:] = np.arange(len(pause)) % _PAUSE_RUN == 0
    firsts = np.flatnonzero(begins_run)
    weights = np.diff(firsts, append=start)
    stand_ins, run_lengths = _fold_padding(start, window, _RUNS if pauses is None else _CONSTANT_RUNS)
    rows = np.concatenate([firsts + weights // 2, stand_ins])
    return RowPlan(rows, np.concatenate([weights, run_lengths]), len(firsts), start)


def _fold_padding(start: int, window: int, runs: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stand-ins, and the number of rows that each stands for.

    Runs are short at both ends of the padding and long in the middle, and the row kept moves about within
    them, so that the choice cannot fall in step with the position sinusoids. Against the middles of equal
    runs, this lowers the divergence from the exact model by a third.
    """
    spare = window - _LAST_ROWS - start - runs
    if spare <= 0:
        return np.arange(start, window), np.ones(window - start, np.int64)
    steps = np.arange(runs + 1)
    powers = steps**_BOUNDARY_EXPONENT
    bounds = start + steps + np.round(spare * (powers / (powers + powers[::-1]))).astype(np.int64)
    lengths = np.diff(bounds)
    rows = bounds[:-1] + (lengths * spread_offsets(runs)).astype(np.int64)
    return np.r_[rows, window - _LAST_ROWS : window], np.r_[lengths, [1] * _LAST_ROWS]
