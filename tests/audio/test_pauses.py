from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.audio.pauses import cut_at_pauses
from stapes.audio.recording import SAMPLE_RATE, Recording

WINDOW = 30 * SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(0, 0.1, 70 * SAMPLE_RATE).astype(np.float32)


def cuts(seconds, *pauses):
    """The cuts, in seconds, in noise with (start, stop, gain) pauses."""
    samples = NOISE[: round(seconds * SAMPLE_RATE)].copy()
    for start, stop, gain in pauses:
        samples[round(start * SAMPLE_RATE) : round(stop * SAMPLE_RATE)] *= gain
    return [start / SAMPLE_RATE for start, _ in cut_at_pauses(Recording(samples), WINDOW)][1:]


def test_what_fits_is_not_cut():
    assert cuts(30, (20, 22, 0)) == []


def test_cuts_fall_in_the_middle_of_pauses():
    assert cuts(70, (20, 21, 0.01), (43, 46, 0)) == pytest.approx([20.5, 44.5], abs=0.03)


def test_a_long_pause_beats_a_deeper_brief_stop():
    assert cuts(40, (18, 18.5, 0.1), (27, 27.08, 0)) == pytest.approx([18.25], abs=0.03)


def test_a_brief_stop_beats_unbroken_sound():
    assert cuts(40, (27, 27.08, 0.05)) == pytest.approx([27.04], abs=0.03)


def test_pauses_that_would_leave_a_short_span_are_passed_over():
    assert cuts(30.5, (3, 6, 0), (22, 22.2, 0.1), (29, 30, 0)) == pytest.approx([22.1], abs=0.03)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    limit=st.integers(1, 500) | st.integers(4 * SAMPLE_RATE, 10 * SAMPLE_RATE),
    windows=st.floats(0, 6),
    gain=st.sampled_from([0, 1e-30, 1]),
)
def test_spans_cover_everything_once(limit, windows, gain):
    length = round(limit * windows)
    spans = list(cut_at_pauses(Recording(NOISE[:length] * gain), limit))
    assert (spans[0][0], spans[-1][1]) == (0, length)
    assert all(before[1] == after[0] for before, after in pairwise(spans))
    assert all(limit / 2 <= stop - start <= limit for start, stop in spans[:-1])
    shortest = 2 * SAMPLE_RATE if limit >= 4 * SAMPLE_RATE else 1
    assert min(length, shortest) <= spans[-1][1] - spans[-1][0] <= limit
