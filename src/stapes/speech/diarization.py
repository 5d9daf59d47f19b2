"""Who said each word, found by clustering vectors of the voices."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import AudioChunk, Span, SpeechFilter
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.prompt import Audio
from stapes.speech.options import MAX_SPEAKERS
from stapes.speech.transcript import Segment, Transcript, Word
from stapes.speech.words import ends_sentence

Vectors = NDArray[np.float32]

_MOST_VECTORS = 2000
# The search begins with more groups than there can be speakers, of about this many vectors or more.
_FIRST_GROUPS, _VECTORS_PER_GROUP = 24, 4
# Groups that are more alike than this are one speaker.
_SAME_SPEAKER = 0.84
_FEWEST_VECTORS, _NOISE_VECTORS = 3, 1.5


def similarities(a: Vectors, b: Vectors) -> Vectors:
    # Not `@`, which would wake a pool of BLAS threads beside the engine's.
    return np.asarray(np.einsum("id,jd->ij", a, b))


def find_speakers(voices: Vectors, count: int | None) -> Vectors:
    """A unit vector for each speaker. There are `count`, if it is given and there are voices enough."""
    voices = voices[:: -(-len(voices) // _MOST_VECTORS)]
    groups = min(max(min(len(voices) // _VECTORS_PER_GROUP, _FIRST_GROUPS), 2 * (count or 1)), len(voices))
    centres = _spread_out(voices, groups)
    while True:
        centres, sizes = _refine(voices, centres)
        if len(centres) <= (count or 1):
            return centres
        # The fewer voices a centre averages, the further noise has moved it from every other.
        reliability = np.sqrt(sizes / (sizes + _NOISE_VECTORS))
        alike = similarities(centres, centres) / np.outer(reliability, reliability)
        np.fill_diagonal(alike, -1)
        if sizes.min() < _FEWEST_VECTORS:
            first = int(sizes.argmin())
            second = int(alike[first].argmax())
        else:
            first, second = divmod(int(alike.argmax()), len(alike))
            if not count and len(centres) <= MAX_SPEAKERS and alike[first, second] < _SAME_SPEAKER:
                return centres
        centres[first] = _unit(sizes[first] * centres[first] + sizes[second] * centres[second])
        centres = np.delete(centres, second, 0)


def _spread_out(voices: Vectors, count: int) -> Vectors:
    """Each is the voice least like those before it, so that a speaker who says little gets one too."""
    chosen, nearest = [0], similarities(voices, voices[:1])[:, 0]
    while len(chosen) < count:
        chosen.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, similarities(voices, voices[chosen[-1:]])[:, 0])
    return voices[chosen]


def _refine(voices: Vectors, centres: Vectors) -> tuple[Vectors, NDArray[np.int64]]:
    """A few rounds of k-means. Returns the centres that have members, and how many each has."""
    for _ in range(3):
        nearest = similarities(voices, centres).argmax(1)
        used, sizes = np.unique(nearest, return_counts=True)
        centres = np.array([_unit(voices[nearest == group].sum(0)) for group in used])
    return centres, sizes


def _unit(vector: Vectors) -> Vectors:
    return np.asarray(vector / max(float(np.sqrt(np.square(vector).sum())), 1e-9), np.float32)


# Voices are sampled within stretches that have no pause, as speakers mostly change at one.
_UNBROKEN = SpeechFilter(padding_ms=0, silence_ms=250)
_CLIP_SAMPLES, _HOP_SAMPLES = SAMPLE_RATE * 8 // 5, SAMPLE_RATE // 2
# A shorter clip is given to a speaker, but has no say in who the speakers are.
_RELIABLE_SAMPLES = SAMPLE_RATE
_CLIPS_PER_REQUEST = 32
# What a change of speaker must gain, in similarity times seconds.
_CHANGE_IN_SENTENCE, _CHANGE_AT_BREAK = 0.15, 0.03
_PAUSE_SECONDS = 0.25


async def with_speakers(
    transcript: Transcript, recording: Recording, engine: AsyncEngine, count: int | None
) -> Transcript:
    """Its segments, split wherever the speaker changes. `count` is the number of speakers, if known."""
    words = transcript.words
    if clips := await asyncio.to_thread(voice_clips, recording, words):
        voices = await embed_voices(engine, recording, clips)
        speakers = await asyncio.to_thread(speakers_of_words, words, clips, voices, count)
    else:
        speakers = [0] * len(words)
    remaining = iter(speakers)
    segments = [
        part for s in transcript.segments for part in _split(s, list(islice(remaining, len(s.words))))
    ]
    found = len(set(speakers))
    warnings = (
        [f"only {found} of the {count} speakers could be told apart"] if count and 0 < found < count else []
    )
    return replace(transcript, segments=segments, warnings=transcript.warnings + warnings)


def _split(segment: Segment, speakers: list[int]) -> Iterator[Segment]:
    first_token = 0
    for speaker, run in groupby(zip(speakers, segment.words, strict=True), lambda pair: pair[0]):
        words = [word for _, word in run]
        tokens = slice(first_token, first_token := first_token + sum(word.token_count for word in words))
        yield replace(
            segment,
            text="".join(word.word for word in words),
            start=words[0].start,
            end=words[-1].end,
            speaker=speaker,
            words=words,
            tokens=segment.tokens[tokens],
            logprobs=segment.logprobs[tokens],
        )


def voice_clips(recording: Recording, words: list[Word]) -> list[Span]:
    """Overlapping clips that cover the speech that has words."""
    starts, ends = (np.array([getattr(w, edge) * SAMPLE_RATE for w in words]) for edge in ("start", "end"))
    spans = AudioChunk.spoken(recording, 0, _UNBROKEN).spans
    worded = [(a, b) for a, b in spans if ((starts < b) & (ends > a)).any()]
    clips = []
    for start, stop in worded:
        spare = max(stop - start - _CLIP_SAMPLES, 0)
        for offset in np.linspace(0, spare, 1 + -(-spare // _HOP_SAMPLES)).astype(int).tolist():
            clips.append((start + offset, min(start + offset + _CLIP_SAMPLES, stop)))
    return clips


async def embed_voices(engine: AsyncEngine, recording: Recording, clips: list[Span]) -> Vectors:
    remaining, parts = iter(clips), []
    while batch := list(islice(remaining, _CLIPS_PER_REQUEST)):
        parts.append(await engine.embed_speakers([Audio(recording.read(*clip).tobytes()) for clip in batch]))
    return np.concatenate(parts)


def speakers_of_words(words: list[Word], clips: list[Span], voices: Vectors, count: int | None) -> list[int]:
    """Numbered from 0, in the order in which they first speak."""
    bounds = np.array(clips) / SAMPLE_RATE
    reliable = np.array([stop - start >= _RELIABLE_SAMPLES for start, stop in clips])
    enough = reliable.sum() >= (count or 1)
    fits = similarities(voices, find_speakers(voices[reliable] if enough else voices, count))
    path = _best_path(np.array([_evidence(word, bounds, fits) for word in words]), list(_change_costs(words)))
    order = list(dict.fromkeys(path))
    return [order.index(speaker) for speaker in path]


def _evidence(word: Word, bounds: NDArray[np.float64], fits: Vectors) -> NDArray[np.float64]:
    """For each speaker, from the clips that hold the word, and most from those centred on it."""
    near = slice(np.searchsorted(bounds[:, 1], word.start), np.searchsorted(bounds[:, 0], word.end))
    starts, stops = bounds[near].T
    heard = np.minimum(stops, word.end) - np.maximum(starts, word.start)
    weights = heard / (0.25 + np.abs(starts + stops - word.start - word.end) / 2) ** 2
    if not weights.sum() > 0:
        return np.zeros(fits.shape[1])
    return np.asarray(heard.max() * np.average(fits[near], 0, weights))


def _change_costs(words: list[Word]) -> Iterator[float]:
    for before, after in pairwise(words):
        at_break = ends_sentence(before.word) or after.start - before.end >= _PAUSE_SECONDS
        yield _CHANGE_AT_BREAK if at_break else _CHANGE_IN_SENTENCE


def _best_path(evidence: NDArray[np.float64], costs: list[float]) -> list[int]:
    """The speaker of each word, with the most evidence less the costs of the changes."""
    totals, sources = evidence[0], []
    for row, cost in zip(evidence[1:], costs, strict=True):
        changed = totals.max() - cost
        sources.append(np.where(totals >= changed, np.arange(len(totals)), totals.argmax()))
        totals = np.maximum(totals, changed) + row
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]
