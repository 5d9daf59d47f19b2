"""Padding folding: which of a window's encoder rows to compute.

Attention has learned to rest its weight on the padding after a clip, so the padding cannot be cut off.
But neighbouring padding rows are nearly alike. One row can stand for a run of them, if the logarithm of
the run's length is added to its score wherever it is a key.
"""

from itertools import pairwise

_MARGIN_ROWS = 25
_LAST_ROWS = 4
_RUNS = 96

# Runs are short at both ends of the padding and long in the middle, and the row kept moves about within
# them, so that the choice cannot fall in step with the position sinusoids. Against the middles of equal
# runs, this lowers the divergence from the exact model by a third.
_EDGES = [i**1.75 / (i**1.75 + (_RUNS - i) ** 1.75) for i in range(_RUNS + 1)]
_PLACES = [(0.5 + i * 0.618034) % 1 for i in range(_RUNS)]


def plan_rows(heard: int, window: int) -> tuple[list[int], list[int]]:
    """The rows to keep when the first `heard` hold audio, and the number of rows that each stands for."""
    start, stop = heard + _MARGIN_ROWS, window - _LAST_ROWS
    if stop - start <= _RUNS:
        return list(range(window)), [1] * window
    spare = stop - start - _RUNS
    runs = list(pairwise(start + i + round(spare * edge) for i, edge in enumerate(_EDGES)))
    stand_ins = [
        first + int((end - first) * place) for (first, end), place in zip(runs, _PLACES, strict=True)
    ]
    rows = [*range(start), *stand_ins, *range(stop, window)]
    weights = [1] * start + [end - first for first, end in runs] + [1] * _LAST_ROWS
    return rows, weights
