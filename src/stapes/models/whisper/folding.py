"""Padding folding: which of a window's encoder rows to compute.

Attention has learned to rest its weight on the padding after a clip, so the padding cannot be cut off.
But neighbouring padding rows are nearly alike. One row can stand for a run of them, if the logarithm of
the run's length is added to its score wherever it is a key.
"""

from itertools import pairwise

# Larger values keep the result closer to the exact model's, and cost more rows. A change to any constant here
# needs a new NUMERICS_VERSION.
_MARGIN_ROWS = 25  # kept in full after the audio, 0.5 s
_LAST_ROWS = 4  # kept in full at the end of the window
_RUNS = 96  # that the rest of the padding is folded into
_BOUNDARY_EXPONENT = 1.75  # 1 would give runs of equal length.
_GOLDEN_RATIO_STEP = 0.618034  # The fractions of its multiples are spread evenly.

# Runs are short at both ends of the padding and long in the middle, and the row kept moves about within
# them, so that the choice cannot fall in step with the position sinusoids. Against the middles of equal
# runs, this lowers the divergence from the exact model by a third.
_BOUNDARIES = [
    i**_BOUNDARY_EXPONENT / (i**_BOUNDARY_EXPONENT + (_RUNS - i) ** _BOUNDARY_EXPONENT)
    for i in range(_RUNS + 1)
]
_OFFSETS = [(0.5 + i * _GOLDEN_RATIO_STEP) % 1 for i in range(_RUNS)]


def plan_rows(audio_rows: int, window: int) -> tuple[list[int], list[int]]:
    """The rows to compute for a clip of `audio_rows`, and the number of rows that each stands for."""
    start, stop = audio_rows + _MARGIN_ROWS, window - _LAST_ROWS
    if stop - start <= _RUNS:
        return list(range(window)), [1] * window
    spare = stop - start - _RUNS
    runs = list(pairwise(start + i + round(spare * boundary) for i, boundary in enumerate(_BOUNDARIES)))
    representatives = [
        first + int((end - first) * offset) for (first, end), offset in zip(runs, _OFFSETS, strict=True)
    ]
    rows = [*range(start), *representatives, *range(stop, window)]
    weights = [1] * start + [end - first for first, end in runs] + [1] * _LAST_ROWS
    return rows, weights
