"""A passage as timed words and sentences, on the recording's own timeline."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.transcript import Segment, TokenLogprob, Word
from stapes.speech.words import ends_sentence

# Alignment gives each pause to a word beside it. A pause longer than this is taken off the word again.
_LONGEST_PAUSE_IN_WORD = SAMPLE_RATE
_MARGIN_SAMPLES = SAMPLE_RATE // 10
_PAUSE_BETWEEN_SEGMENTS = 1.0


def seconds(samples: int) -> float:
    """Rounded down, so that no time can pass the end of the recording."""
    return samples * 1000 // SAMPLE_RATE / 1000


def make_segments(passage: Hypothesis, channel: int | None) -> list[Segment]:
    if not passage.words:
        return []
    words = _timed_words(passage)
    breaks = [
        index for index, (before, after) in enumerate(pairwise(words), start=1) if _is_break(before, after)
    ]
    segments = []
    for first, stop in pairwise([0, *breaks, len(words)]):
        tokens = range(passage.words[first].first, passage.words[stop - 1].stop)
        segments.append(
            Segment(
                text="".join(word.word for word in words[first:stop]),
                start=words[first].start,
                end=words[stop - 1].end,
                channel=channel,
                language=passage.language,
                words=words[first:stop],
                tokens=[passage.tokens[i] for i in tokens],
                logprobs=[TokenLogprob(passage.token_bytes[i], passage.logprobs[i]) for i in tokens],
                seek=passage.excerpt.spans[0][0] // STEP_SAMPLES,
                temperature=passage.temperature,
                avg_logprob=passage.avg_logprob,
                compression_ratio=passage.compression_ratio,
                no_speech_prob=passage.no_speech,
            )
        )
    return segments


def _is_break(before: Word, after: Word) -> bool:
    return ends_sentence(before.word) or after.start - before.end >= _PAUSE_BETWEEN_SEGMENTS


def merged(pieces: list[Segment]) -> list[Segment]:
    """Sentences that were committed a few words at a time, whole again."""
    segments: list[Segment] = []
    for piece in pieces:
        if not segments or _is_break(segments[-1].words[-1], piece.words[0]):
            segments.append(piece)
            continue
        last = segments.pop()
        joined = {
            name: getattr(last, name) + getattr(piece, name)
            for name in ("text", "words", "tokens", "logprobs")
        }
        average = fmean(token.logprob for token in joined["logprobs"])
        segments.append(replace(last, **joined, end=piece.end, avg_logprob=average))
    return segments


def _timed_words(passage: Hypothesis) -> list[Word]:
    times = passage.times or estimated_times(passage)
    edges = passage.excerpt.edges.tolist()
    spans = [
        _spoken_span(passage, edges, times[word.first], times[word.spoken_stop]) for word in passage.words
    ]
    starts = passage.excerpt.on_timeline(np.array([start for start, _ in spans])).tolist()
    return [
        Word(
            word=word.text,
            start=seconds(origin),
            end=seconds(origin + stop - start),
            probability=fmean(map(math.exp, passage.logprobs[word.first : word.spoken_stop])),
            token_count=word.stop - word.first,
        )
        for word, origin, (start, stop) in zip(passage.words, starts, spans, strict=True)
    ]


def estimated_times(passage: Hypothesis) -> list[int]:
    """The text's bytes, spread evenly over the speech."""
    steps = (
        np.flatnonzero(passage.is_speech) if passage.is_speech.any() else np.arange(len(passage.is_speech))
    )
    written = np.cumsum([0, *map(len, passage.token_bytes)])
    times: list[int] = (steps[written * (len(steps) - 1) // written[-1]] * STEP_SAMPLES).tolist()
    return times


def _spoken_span(passage: Hypothesis, edges: list[int], start: int, stop: int) -> Span:
    """The part of a word's positions that is speech. It never crosses a place where audio was left out."""
    if joints := [edge for edge in edges if start < edge < stop]:
        parts = list(pairwise([start, *joints, stop]))
        start, stop = max(reversed(parts), key=lambda part: passage.speech_seconds(*part))
    if stop - start <= _LONGEST_PAUSE_IN_WORD and not joints:
        return start, stop
    first = start // STEP_SAMPLES
    speech = (np.flatnonzero(passage.is_speech[first : stop // STEP_SAMPLES]) + first) * STEP_SAMPLES
    if not len(speech):
        return start, stop
    # The last word's end may reach into this one, so of several stretches of speech the longest counts.
    stretch = max(
        reversed(np.split(speech, np.flatnonzero(np.diff(speech) > _LONGEST_PAUSE_IN_WORD // 2) + 1)), key=len
    )
    return max(start, int(stretch[0]) - _MARGIN_SAMPLES), min(stop, int(stretch[-1]) + _MARGIN_SAMPLES)
