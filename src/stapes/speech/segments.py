"""Turning a hypothesis into timed words and sentences, on the recording's own timeline."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk, Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis, Token
from stapes.speech.transcript import Segment, TokenLogprob, Word, to_seconds
from stapes.speech.words import ends_sentence


@dataclass(frozen=True)
class PausePolicy:
    """What becomes of pauses. A decoder's token ends where the next starts, so its words include them."""

    # A longer word is taken to hold a pause, and is cut down to its speech. Others keep the model's times.
    max_word_samples: int = SAMPLE_RATE
    # Within such a word, a pause this long separates two stretches of speech, of which the longer is kept.
    pause_samples: int = SAMPLE_RATE // 2
    margin_samples: int = SAMPLE_RATE // 10  # kept on each side of that stretch
    segment_break_seconds: float = 1.0  # a pause this long ends a segment, even within a sentence


PAUSES = PausePolicy()


@dataclass(frozen=True, kw_only=True)
class TextPiece:
    """Final text from one hypothesis, as plain data that no longer refers to the audio."""

    tokens: tuple[Token, ...]
    language: str | None
    prompt_tokens: int
    finished: bool  # if not, the next piece begins with the same tokens, and this one has no segments yet
    segments: tuple[Segment, ...] = ()
    timed: bool = True  # False if the times in its segments are estimates
    continues: bool = False  # it goes on from an earlier piece of the same hypothesis, so needs no space


def unfinished_piece(hypothesis: Hypothesis) -> TextPiece:
    return TextPiece(
        tokens=hypothesis.tokens,
        language=hypothesis.language.code,
        prompt_tokens=hypothesis.prompt_tokens,
        finished=False,
    )


def finished_piece(
    hypothesis: Hypothesis, first: int = 0, stop: int | None = None, *, channel: int | None = None
) -> TextPiece:
    """Make `tokens[first:stop]` into timed words and segments."""
    needs_estimates = bool(hypothesis.words) and not hypothesis.timed
    part = (_with_estimated_spans(hypothesis) if needs_estimates else hypothesis).part(first, stop)
    segments = _make_segments(part, channel)
    return TextPiece(
        tokens=hypothesis.tokens[first:stop],
        language=hypothesis.language.code,
        prompt_tokens=hypothesis.prompt_tokens,
        finished=True,
        segments=segments,
        timed=not (needs_estimates and segments),
        continues=first > 0,
    )


def _with_estimated_spans(hypothesis: Hypothesis) -> Hypothesis:
    """Spread the text's bytes evenly over the speech, for a model that gives no times."""
    is_speech = hypothesis.chunk.is_speech
    steps = np.flatnonzero(is_speech) if is_speech.any() else np.arange(len(is_speech))
    offsets = np.cumsum([0, *(len(token.bytes) for token in hypothesis.tokens)])
    edges = (steps[offsets * (len(steps) - 1) // offsets[-1]] * STEP_SAMPLES).tolist()
    spans = zip(hypothesis.tokens, pairwise(edges), strict=True)
    return replace(hypothesis, tokens=tuple(token._replace(span=span) for token, span in spans))


def _make_segments(hypothesis: Hypothesis, channel: int | None) -> tuple[Segment, ...]:
    if not hypothesis.words:
        return ()
    words = _timed_words(hypothesis)
    breaks = [index for index, pair in enumerate(pairwise(words), start=1) if _is_break(*pair)]
    segments = []
    for first, stop in pairwise([0, *breaks, len(words)]):
        tokens = hypothesis.tokens[hypothesis.words[first].first : hypothesis.words[stop - 1].stop]
        segments.append(
            Segment(
                text="".join(word.word for word in words[first:stop]),
                start=words[first].start,
                end=words[stop - 1].end,
                channel=channel,
                language=hypothesis.language.code,
                words=words[first:stop],
                tokens=[token.id for token in tokens],
                logprobs=[TokenLogprob(token.bytes, token.logprob) for token in tokens],
                seek=hypothesis.chunk.spans[0][0] // STEP_SAMPLES,
                temperature=hypothesis.temperature,
                avg_logprob=hypothesis.avg_logprob,
                compression_ratio=hypothesis.compression_ratio,
                no_speech_prob=hypothesis.no_speech_prob,
            )
        )
    return tuple(segments)


def _is_break(before: Word, after: Word) -> bool:
    return ends_sentence(before.word) or after.start - before.end >= PAUSES.segment_break_seconds


def _timed_words(hypothesis: Hypothesis) -> list[Word]:
    chunk = hypothesis.chunk
    spans = [
        _spoken_span(chunk, hypothesis.word_start(word), hypothesis.word_end(word))
        for word in hypothesis.words
    ]
    origins = chunk.on_timeline(np.array([start for start, _ in spans])).tolist()
    return [
        Word(
            word=word.text,
            start=to_seconds(origin),
            end=to_seconds(origin + stop - start),
            probability=fmean(map(math.exp, hypothesis.logprobs[word.first : word.spoken_stop])),
            token_count=word.stop - word.first,
        )
        for word, origin, (start, stop) in zip(hypothesis.words, origins, spans, strict=True)
    ]


def _spoken_span(chunk: AudioChunk, start: int, stop: int) -> Span:
    """Narrow a word's positions to its speech. The result never crosses a place where audio was left out."""
    if joints := [edge for edge in chunk.edges if start < edge < stop]:
        parts = list(pairwise([start, *joints, stop]))
        start, stop = max(reversed(parts), key=lambda part: chunk.speech_seconds(*part))
    elif stop - start <= PAUSES.max_word_samples:
        return start, stop
    first = start // STEP_SAMPLES
    speech = (np.flatnonzero(chunk.is_speech[first : stop // STEP_SAMPLES]) + first) * STEP_SAMPLES
    if not len(speech):
        return start, stop
    # The end of the word before may reach into this one, so of several stretches the longest counts.
    stretches = np.split(speech, np.flatnonzero(np.diff(speech) > PAUSES.pause_samples) + 1)
    longest = max(reversed(stretches), key=len)
    return max(start, int(longest[0]) - PAUSES.margin_samples), min(
        stop, int(longest[-1]) + PAUSES.margin_samples
    )


def join_sentences(parts: Iterable[Segment]) -> list[Segment]:
    """Make whole again the sentences that a live session committed a few words at a time."""
    segments: list[Segment] = []
    for part in parts:
        if not segments or _is_break(segments[-1].words[-1], part.words[0]):
            segments.append(part)
            continue
        last = segments[-1]
        logprobs = last.logprobs + part.logprobs
        segments[-1] = replace(
            last,
            text=last.text + part.text,
            end=part.end,
            words=last.words + part.words,
            tokens=last.tokens + part.tokens,
            logprobs=logprobs,
            avg_logprob=fmean(token.logprob for token in logprobs),
        )
    return segments
