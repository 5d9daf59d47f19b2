"""Who said each word: sample the voices in short clips, cluster their embeddings, and label the words."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import AudioChunk, Span, SpeechFilter
from stapes.audio.recording import SAMPLE_RATE, Recording, Samples
from stapes.speech.options import MAX_SPEAKERS
from stapes.speech.transcript import Segment, Transcript, Word
from stapes.speech.words import ends_sentence

Vectors = NDArray[np.float32]


class SpeakerEmbedder(Protocol):
    """A voice model."""

    def check(self) -> None:
        """Raise InvalidRequestError if the model cannot be used, before any work is done."""

    async def embed(self, clips: Sequence[Samples]) -> Vectors:
        """Return a unit vector for the voice in each clip."""


@dataclass(frozen=True)
class ClipPolicy:
    """How voices are sampled."""

    # Clips lie within stretches that have no pause of this length, as speakers mostly change at one.
    pause_ms: int = 250
    samples: int = SAMPLE_RATE * 8 // 5  # 1.6 s, the length that the voice model was made for
    hop_samples: int = SAMPLE_RATE // 2  # a shorter hop places a change more exactly, and costs more clips
    # A shorter clip is given to a speaker, but has no say in who the speakers are.
    reliable_samples: int = SAMPLE_RATE
    per_request: int = 32  # bounds the audio in memory


@dataclass(frozen=True)
class ClusterPolicy:
    """How embeddings are grouped into speakers."""

    max_vectors: int = 2000  # more are thinned out evenly, so that the cost does not grow with length
    # The search begins with more clusters than there can be speakers, each of about so many vectors or more.
    initial_clusters: int = 24
    vectors_per_cluster: int = 4
    kmeans_rounds: int = 3  # after each merge
    # Clusters whose cosine is higher are one speaker. Raising it splits speakers; lowering it merges them.
    same_speaker: float = 0.84
    min_vectors: int = 3  # a smaller cluster is taken for noise, and joins its nearest
    noise_vectors: float = 1.5  # the size of a cluster whose centre is half noise


@dataclass(frozen=True)
class TurnPolicy:
    """How words are given to speakers."""

    # What a change of speaker must gain, in similarity times seconds. Higher costs miss more short turns.
    change_in_sentence: float = 0.15
    change_at_break: float = 0.03  # after a sentence, or at a pause of this length
    pause_seconds: float = 0.25
    # Added to a clip's distance from a word, so that one centred exactly on it does not decide alone.
    distance_floor_seconds: float = 0.25


CLIPS = ClipPolicy()
CLUSTERS = ClusterPolicy()
TURNS = TurnPolicy()


async def with_speakers(
    transcript: Transcript, recording: Recording, embedder: SpeakerEmbedder, num_speakers: int | None
) -> Transcript:
    """Return the transcript with a speaker for each segment. A segment is split where the speaker changes."""
    words = transcript.words
    if clips := await asyncio.to_thread(voice_clips, recording, words):
        voices = await embed_voices(embedder, recording, clips)
        speakers = await asyncio.to_thread(speakers_of_words, words, clips, voices, num_speakers)
    else:
        speakers = [0] * len(words)
    remaining = iter(speakers)
    segments: list[Segment] = []
    for segment in transcript.segments:
        segments += _split(segment, list(islice(remaining, len(segment.words))))
    warnings, found = list(transcript.warnings), len(set(speakers))
    if num_speakers and 0 < found < num_speakers:
        warnings.append(f"only {found} of the {num_speakers} speakers could be told apart")
    return replace(transcript, segments=segments, warnings=warnings)


def _split(segment: Segment, speakers: list[int]) -> Iterator[Segment]:
    """Yield a segment for each run of words that have the same speaker."""
    first = 0
    for speaker, run in groupby(zip(speakers, segment.words, strict=True), lambda pair: pair[0]):
        words = [word for _, word in run]
        stop = first + sum(word.token_count for word in words)
        yield replace(
            segment,
            text="".join(word.word for word in words),
            start=words[0].start,
            end=words[-1].end,
            speaker=speaker,
            words=words,
            tokens=segment.tokens[first:stop],
            logprobs=segment.logprobs[first:stop],
        )
        first = stop


def voice_clips(recording: Recording, words: list[Word]) -> list[Span]:
    """Return overlapping clips that cover the speech that has words."""
    starts = np.array([word.start * SAMPLE_RATE for word in words])
    ends = np.array([word.end * SAMPLE_RATE for word in words])
    unbroken = SpeechFilter(padding_ms=0, silence_ms=CLIPS.pause_ms)
    clips = []
    for start, stop in AudioChunk.spoken(recording, 0, unbroken).spans:
        if not ((starts < stop) & (ends > start)).any():
            continue
        spare = max(stop - start - CLIPS.samples, 0)
        num_clips = 1 + math.ceil(spare / CLIPS.hop_samples)
        for offset in np.linspace(0, spare, num_clips).astype(int).tolist():
            clips.append((start + offset, min(start + offset + CLIPS.samples, stop)))
    return clips


async def embed_voices(embedder: SpeakerEmbedder, recording: Recording, clips: list[Span]) -> Vectors:
    """Return a unit vector for the voice in each clip, reading only a few clips at a time."""
    parts = []
    for first in range(0, len(clips), CLIPS.per_request):
        batch = clips[first : first + CLIPS.per_request]
        parts.append(await embedder.embed([recording.read(*clip) for clip in batch]))
    return np.concatenate(parts)


def speakers_of_words(
    words: list[Word], clips: list[Span], voices: Vectors, num_speakers: int | None
) -> list[int]:
    """Return each word's speaker. They are numbered from 0, in the order in which they first speak."""
    bounds = np.array(clips) / SAMPLE_RATE
    reliable = voices[[stop - start >= CLIPS.reliable_samples for start, stop in clips]]
    speakers = find_speakers(reliable if len(reliable) >= (num_speakers or 1) else voices, num_speakers)
    scores = similarities(voices, speakers)
    path = _best_path(np.array([_evidence(word, bounds, scores) for word in words]), _change_costs(words))
    order = list(dict.fromkeys(path))
    return [order.index(speaker) for speaker in path]


def _evidence(word: Word, bounds: NDArray[np.float64], scores: Vectors) -> NDArray[np.float64]:
    """Score each speaker for a word, from the clips that hold it, and most from those centred on it."""
    near = slice(np.searchsorted(bounds[:, 1], word.start), np.searchsorted(bounds[:, 0], word.end))
    starts, stops = bounds[near].T
    overlaps = np.minimum(stops, word.end) - np.maximum(starts, word.start)
    distances = np.abs(starts + stops - word.start - word.end) / 2
    weights = overlaps / (TURNS.distance_floor_seconds + distances) ** 2
    if not weights.sum() > 0:
        return np.zeros(scores.shape[1])
    return np.asarray(overlaps.max() * np.average(scores[near], 0, weights))


def _change_costs(words: list[Word]) -> list[float]:
    """Return the cost of a change of speaker between each word and the next."""
    costs = []
    for before, after in pairwise(words):
        at_break = ends_sentence(before.word) or after.start - before.end >= TURNS.pause_seconds
        costs.append(TURNS.change_at_break if at_break else TURNS.change_in_sentence)
    return costs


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


def similarities(a: Vectors, b: Vectors) -> Vectors:
    """Return the cosine of each unit vector in `a` with each in `b`."""
    # Not `@`, which would wake a pool of BLAS threads beside the engine's.
    return np.asarray(np.einsum("id,jd->ij", a, b))


def find_speakers(voices: Vectors, num_speakers: int | None) -> Vectors:
    """Return a unit vector for each speaker, by merging the two most alike clusters again and again.

    There are `num_speakers` if that is given and there are voices enough.
    """
    voices = voices[:: math.ceil(len(voices) / CLUSTERS.max_vectors)]
    min_clusters = num_speakers or 1
    initial = min(len(voices) // CLUSTERS.vectors_per_cluster, CLUSTERS.initial_clusters)
    centres = _farthest_points(voices, min(max(initial, 2 * min_clusters), len(voices)))
    while True:
        centres, sizes = _kmeans(voices, centres)
        if len(centres) <= min_clusters:
            return centres
        # The fewer voices a centre averages, the further noise has moved it from every other.
        reliability = np.sqrt(sizes / (sizes + CLUSTERS.noise_vectors))
        alike = similarities(centres, centres) / np.outer(reliability, reliability)
        np.fill_diagonal(alike, -1)
        if sizes.min() < CLUSTERS.min_vectors:
            first = int(sizes.argmin())
            second = int(alike[first].argmax())
        else:
            first, second = divmod(int(alike.argmax()), len(alike))
            all_differ = alike[first, second] < CLUSTERS.same_speaker
            if not num_speakers and len(centres) <= MAX_SPEAKERS and all_differ:
                return centres
        centres[first] = _unit(sizes[first] * centres[first] + sizes[second] * centres[second])
        centres = np.delete(centres, second, 0)


def _farthest_points(voices: Vectors, count: int) -> Vectors:
    """Pick voices, each the least like those before it, so that a speaker who says little gets one too."""
    chosen, nearest = [0], similarities(voices, voices[:1])[:, 0]
    while len(chosen) < count:
        chosen.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, similarities(voices, voices[chosen[-1:]])[:, 0])
    return voices[chosen]


def _kmeans(voices: Vectors, centres: Vectors) -> tuple[Vectors, NDArray[np.int64]]:
    """Refine the centres. Return those that have members, and how many each has."""
    for _ in range(CLUSTERS.kmeans_rounds):
        nearest = similarities(voices, centres).argmax(1)
        used, sizes = np.unique(nearest, return_counts=True)
        centres = np.array([_unit(voices[nearest == cluster].sum(0)) for cluster in used])
    return centres, sizes


def _unit(vector: Vectors) -> Vectors:
    return np.asarray(vector / max(float(np.sqrt(np.square(vector).sum())), 1e-9), np.float32)
