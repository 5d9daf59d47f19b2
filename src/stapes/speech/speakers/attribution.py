"""Giving each word to one of the speakers that were found.

A word has two kinds of evidence: the voice of the clip that it lies in, and the local speakers who are active
during it. The second decides for a short answer. Its own clip says little, but the segmentation hears that it
is not the person who asked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import Span
from stapes.models.speaker.config import WINDOW_FRAMES
from stapes.speech.speakers.turns import FRAME_SECONDS, WINDOW_WEIGHTS, Windows, local_seconds
from stapes.speech.speakers.voices import Vectors
from stapes.speech.transcript import Word
from stapes.speech.words import ends_sentence

_BLOCK_CLIPS = 256  # bounds the memory
_FAVOURS = np.geomspace(0.5, 8, 12)  # evidence per second, in steps that add up


@dataclass(frozen=True)
class AttributionPolicy:
    """Evidence and costs are like logarithms of odds."""

    voice: float = 4.0  # the evidence of a second of speech whose cosine is higher by the model's spread
    shared_speaker: float = 6.0  # the cost of taking two local speakers of a window for one person
    activity: float = 6.0  # the evidence of a second in which the segmentation has the speaker active
    own_clip: float = 1.5  # the share of `voice` that counts once more, for a word's own clip
    max_word_seconds: float = 0.6  # a longer word counts for no more, as its times may take in a pause
    # What a change of speaker must gain. Higher costs miss more short turns.
    change_in_sentence: float = 2.0
    change_at_pause: float = 0.5
    change_after_sentence: float = 0.05
    pause_seconds: float = 0.25


ATTRIBUTION = AttributionPolicy()


def speakers_of_words(
    words: Sequence[Word],
    frames: NDArray[np.int64],
    clips: Sequence[Span],
    scores: Vectors,
    windows: Windows | None,
    min_count: int = 1,
) -> list[int]:
    """Return each word's speaker. They are numbered from 0, in the order in which they first speak.

    `frames` are the words'. `scores` are [clips, speakers]: cosines, in units of the voice model's spread.
    """
    scores = ATTRIBUTION.voice * (scores - scores.max(1, keepdims=True))
    num_frames = max(int(frames.max()), clips[-1][1], windows.num_frames if windows else 0)
    by_frame = np.zeros((num_frames, scores.shape[1]), np.float32)
    if windows:
        _add_activity(by_frame, windows, _local_scores(windows, clips, scores))
    for (start, stop), row in zip(clips, scores, strict=True):
        by_frame[start:stop] += (ATTRIBUTION.own_clip if windows else 1) * row
    seconds = np.minimum(np.diff(frames) * FRAME_SECONDS, ATTRIBUTION.max_word_seconds)
    evidence = np.array([by_frame[start:stop].mean(0) for start, stop in frames.tolist()]) * seconds
    costs = [_change_cost(*pair) for pair in pairwise(words)]
    path = _best_path(evidence, costs)
    # The caller knows of more speakers than got a word, so the others are favoured until they get some.
    for favour in _FAVOURS:
        if len(set(path)) >= min(min_count, scores.shape[1]):
            break
        evidence += favour * seconds * ~np.isin(np.arange(scores.shape[1]), path)
        path = _best_path(evidence, costs)
    order = list(dict.fromkeys(path))
    return [order.index(speaker) for speaker in path]


def _local_scores(windows: Windows, clips: Sequence[Span], scores: Vectors) -> Vectors:
    """Return [windows, local speakers, speakers]: the evidence of all the clips of each local speaker."""
    totals = np.zeros((len(windows.starts), 3, scores.shape[1]), np.float32)
    for first in range(0, len(clips), _BLOCK_CLIPS):
        block = slice(first, first + _BLOCK_CLIPS)
        near, seconds = local_seconds(windows, clips[block])
        totals[near.start : near.stop] += np.einsum("cwl,cs->wls", seconds, scores[block])
    return totals


def _add_activity(by_frame: Vectors, windows: Windows, local_scores: Vectors) -> None:
    """Add the evidence that each speaker is active, from all the windows that hold a frame."""
    weights = np.zeros(len(by_frame), np.float32)
    for start in windows.starts.tolist():
        weights[start : start + WINDOW_FRAMES] += WINDOW_WEIGHTS
    for start, activity, scores in zip(windows.starts.tolist(), windows.activity, local_scores, strict=True):
        frames = slice(start, start + WINDOW_FRAMES)
        active = np.einsum("fl,ls->fs", activity, _identities(scores, activity.max(0)))
        by_frame[frames] += active * (ATTRIBUTION.activity * WINDOW_WEIGHTS / weights[frames])[:, None]


def _identities(scores: Vectors, presence: Vectors) -> Vectors:
    """Return the probability that each of a window's three local speakers is each speaker."""
    first, second, third = scores
    costs = ATTRIBUTION.shared_speaker * np.outer(presence, presence)
    is_same = np.eye(len(first), dtype=np.float32)
    joint = (
        (first[:, None] + second - costs[0, 1] * is_same)[:, :, None]
        + (third - costs[0, 2] * is_same)[:, None]
        - costs[1, 2] * is_same
    )
    odds = np.exp(joint - joint.max())
    return np.asarray(np.stack([odds.sum((1, 2)), odds.sum((0, 2)), odds.sum((0, 1))]) / odds.sum())


def _change_cost(before: Word, after: Word) -> float:
    if ends_sentence(before.word):
        return ATTRIBUTION.change_after_sentence
    is_pause = after.start - before.end >= ATTRIBUTION.pause_seconds
    return ATTRIBUTION.change_at_pause if is_pause else ATTRIBUTION.change_in_sentence


def _best_path(evidence: NDArray[np.float64], costs: list[float]) -> list[int]:
    """Find by Viterbi's method the speakers with the most evidence, less the costs of their changes."""
    totals, sources = evidence[0], []
    for row, cost in zip(evidence[1:], costs, strict=True):
        changed = totals.max() - cost
        sources.append(np.where(totals >= changed, np.arange(len(totals)), totals.argmax()))
        totals = np.maximum(totals, changed) + row
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]
