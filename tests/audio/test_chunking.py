from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.audio.chunking import AudioChunk, cut_at_pauses
from stapes.audio.recording import SAMPLE_RATE
from tests.audio.media import marked

WINDOW = 30 * SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(0, 0.1, 70 * SAMPLE_RATE).astype(np.float32)


def cuts(seconds, *pauses, speech=None):
    """The cuts, in seconds, in noise with (start, stop, gain) pauses."""
    samples = NOISE[: round(seconds * SAMPLE_RATE)].copy()
    for start, stop, gain in pauses:
        samples[round(start * SAMPLE_RATE) : round(stop * SAMPLE_RATE)] *= gain
    return [
        part.spans[0][0] / SAMPLE_RATE
        for part in cut_at_pauses(AudioChunk.whole(marked(samples, speech)), WINDOW)
    ][1:]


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


def test_under_steady_noise_the_detector_finds_the_pause():
    assert cuts(40, speech=[(0, 21), (21.5, 40)]) == pytest.approx([21.25], abs=0.25)


def test_a_pause_that_was_left_out_is_where_the_cut_falls():
    spans = [(0, 20 * SAMPLE_RATE), (40 * SAMPLE_RATE, 60 * SAMPLE_RATE)]
    parts = cut_at_pauses(AudioChunk(marked(NOISE), 0, tuple(spans)), WINDOW)
    assert [list(part.spans) for part in parts] == [spans[:1], spans[1:]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    limit=st.integers(1, 500) | st.integers(4 * SAMPLE_RATE, 10 * SAMPLE_RATE),
    windows=st.floats(0, 6),
    gain=st.sampled_from([0, 1e-30, 1]),
)
def test_spans_cover_everything_once(limit, windows, gain):
    length = max(round(limit * windows), 1)
    spans = [
        span
        for part in cut_at_pauses(AudioChunk.whole(marked(NOISE[:length] * gain)), limit)
        for span in part.spans
    ]
    assert (spans[0][0], spans[-1][1]) == (0, length)
    assert all(before[1] == after[0] for before, after in pairwise(spans))
    assert all(limit / 2 <= stop - start <= limit for start, stop in spans[:-1])
    shortest = 2 * SAMPLE_RATE if limit >= 4 * SAMPLE_RATE else 1
    assert min(length, shortest) <= spans[-1][1] - spans[-1][0] <= limit
