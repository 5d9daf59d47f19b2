"""Finding the speakers: the two most alike groups of clips are merged, again and again.

Two groups are as alike as their clips are on average. Where they share windows, the segmentation has a say
too, which matters most for short clips. A long recording is taken block by block, so that
the cost grows only with its length and nobody who says little is passed over.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import Span
from stapes.speech.speakers.turns import FRAME_SECONDS, Windows, local_seconds
from stapes.speech.speakers.voices import Vectors, VoiceScale, similarities, unit


@dataclass(frozen=True)
class ClusterPolicy:
    """Changes to a cosine are in units of the voice model's spread."""

    block_clips: int = 400
    kept_groups: int = 100  # what the clips so far are merged into, before the next block joins them
    # What the segmentation adds if it is sure that two groups are one speaker, or takes if they are two.
    segmentation: float = 0.5
    segmentation_doubt: float = 1.5  # the shared time, in seconds squared, at which it counts half
    # A group with less speech than this share of all, within these bounds, is no speaker.
    min_share: float = 0.012
    min_seconds: tuple[float, float] = (0.3, 6.0)
    # Laughs and murmurs make groups of their own. So one with under this many times that minimum must differ
    # from each larger speaker by a margin, and the segmentation's word counts for more.
    minor_ratio: float = 8.0
    minor_share: float = 0.03  # of all speech, if that is more, since they add up over hours
    minor_margin: float = 0.7
    minor_segmentation: float = 1.0


CLUSTERS = ClusterPolicy()


@dataclass
class _Groups:
    """Groups of clips. Every field adds up when two are merged."""

    sums: Vectors  # of the clips' vectors, weighted and corrected for noise
    seconds: Vectors
    # For each pair: the product of their seconds in each window, summed, and the part with one local speaker.
    shared: Vectors
    same: Vectors


def find_speakers(
    clips: Sequence[Span], voices: Vectors, windows: Windows | None, scale: VoiceScale, counts: range
) -> Vectors:
    """Return a unit vector for each speaker. Their number is among `counts`, if there are clips enough."""
    seconds = (np.diff(clips)[:, 0] * FRAME_SECONDS).astype(np.float32)
    # Noise shortens the part of a unit vector that is the voice.
    sums = voices * (seconds * np.sqrt(1 + scale.noise_seconds / seconds))[:, None]
    groups = None
    for members in np.array_split(np.arange(len(clips)), -(-len(clips) // CLUSTERS.block_clips)):
        block = slice(members[0], members[-1] + 1)
        new = _Groups(sums[block], seconds[block], *_shared_time(windows, clips[block]))
        if groups:
            new = _joined(_merge(groups, scale, range(CLUSTERS.kept_groups, CLUSTERS.kept_groups + 1)), new)
        groups = new
    assert groups
    min_seconds = float(np.clip(CLUSTERS.min_share * seconds.sum(), *CLUSTERS.min_seconds))
    groups = _merge(groups, scale, counts, min_seconds)
    return unit(groups.sums[_speakers_among(groups, scale, min_seconds, counts.start)])


def _speakers_among(groups: _Groups, scale: VoiceScale, min_seconds: float, min_count: int) -> list[int]:
    """Return the groups that are people, the largest first. Others make up any shortfall from `min_count`."""
    seconds, order = groups.seconds, np.argsort(-groups.seconds, kind="stable").tolist()
    speakers: list[int] = order[:1]
    major_seconds = max(CLUSTERS.minor_ratio * min_seconds, CLUSTERS.minor_share * float(seconds.sum()))
    for group in order[1:]:
        cosines = similarities(groups.sums[[group]], groups.sums[speakers])[0] / (
            seconds[group] * seconds[speakers]
        )
        agreement = _agreement(groups.same[group, speakers], groups.shared[group, speakers])
        likeness = (cosines - scale.same_speaker) / scale.spread + CLUSTERS.minor_segmentation * agreement
        is_distinct = seconds[group] >= major_seconds or likeness.max() < -CLUSTERS.minor_margin
        if seconds[group] >= min_seconds and is_distinct:
            speakers.append(group)
    return speakers + [group for group in order if group not in speakers][: max(min_count - len(speakers), 0)]


def _agreement(same: Vectors, shared: Vectors) -> Vectors:
    """From 1 if the segmentation is sure that two groups are one speaker, to -1 if it is sure of two."""
    return np.asarray((2 * same - shared) / (shared + CLUSTERS.segmentation_doubt))


def _shared_time(windows: Windows | None, clips: Sequence[Span]) -> tuple[Vectors, Vectors]:
    """Return the fields `shared` and `same` for single clips."""
    local = local_seconds(windows, clips)[1] if windows else np.zeros((len(clips), 1, 1), np.float32)
    heard, flat = local.sum(2), local.reshape(len(local), -1)
    return similarities(heard, heard), similarities(flat, flat)


def _joined(first: _Groups, second: _Groups) -> _Groups:
    def diagonal(upper: Vectors, lower: Vectors) -> Vectors:
        return np.asarray(np.pad(upper, (0, len(lower))) + np.pad(lower, (len(upper), 0)))

    return _Groups(
        np.concatenate([first.sums, second.sums]),
        np.concatenate([first.seconds, second.seconds]),
        diagonal(first.shared, second.shared),
        diagonal(first.same, second.same),
    )


def _merge(groups: _Groups, scale: VoiceScale, counts: range, min_seconds: float = 0) -> _Groups:
    """Merge groups in place, until all differ and those with `min_seconds` number one of `counts`."""
    sums, seconds, shared, same = groups.sums, groups.seconds, groups.shared, groups.same
    products, is_left = similarities(sums, sums), np.ones(len(seconds), bool)

    def likeness(rows: NDArray[np.int64]) -> Vectors:
        cosines = products[rows] / np.outer(seconds[rows], seconds)
        agreement = _agreement(same[rows], shared[rows])
        scores = (cosines - scale.same_speaker) / scale.spread + CLUSTERS.segmentation * agreement
        return np.where(is_left & (rows[:, None] != np.arange(len(seconds))), scores, -np.inf)

    scores = likeness(np.arange(len(seconds)))
    while np.count_nonzero(is_left) > counts.start:
        kept, gone = divmod(int(scores.argmax()), len(scores))
        is_large = is_left & (seconds >= min_seconds)
        num_large = np.count_nonzero(is_large)
        if scores[kept, gone] < 0 and num_large < counts.stop:
            break
        if is_large[kept] and is_large[gone] and num_large <= counts.start:
            scores[kept, gone] = scores[gone, kept] = -np.inf
            if scores.max() == -np.inf:
                break
            continue
        is_left[gone] = False
        sums[kept] += sums[gone]
        seconds[kept] += seconds[gone]
        for pairs in (products, shared, same):
            pairs[kept] += pairs[gone]
            pairs[:, kept] += pairs[:, gone]
        scores[gone] = scores[:, gone] = -np.inf
        scores[kept] = scores[:, kept] = likeness(np.array([kept]))[0]
    left = np.ix_(is_left, is_left)
    return _Groups(sums[is_left], seconds[is_left], shared[left], same[left])
