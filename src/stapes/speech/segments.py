"""Turning a hypothesis into timed words and sentences, on the recording's own timeline."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import fmean

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk, Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis, Token
from stapes.speech.transcript import Segment, TokenLogprob, Word, to_seconds
from stapes.speech.words import ends_sentence


@dataclass(frozen=True)
class PausePolicy:
    """What becomes of pauses. A word's tokens may have been placed on both sides of one."""

    # A longer word is taken to hold a pause, and is cut down to its speech. Others keep the model's times.
    max_word_samples: int = SAMPLE_RATE
    # Within such a word, a pause this long separates two stretches of speech, of which the longer is kept.
    pause_samples: int = SAMPLE_RATE // 2
    margin_samples: int = SAMPLE_RATE // 10  # kept on each side of that stretch
    segment_break_seconds: float = 1.0  # a pause this long ends a segment, even within a sentence


PAUSES = PausePolicy()


@dataclass(frozen=True, kw_only=True)
class TextPiece:
    """Final text from one hypothesis, as immutable data that no longer refers to the audio."""

    tokens: tuple[Token, ...]
    language: str | None
    prompt_tokens: int
    finished: bool  # if not, the next piece begins with the same tokens, and this one has no words yet
    words: tuple[Word, ...] = ()  # they take up the tokens in order, but for any without text at the end
    timed: bool = True  # False if the words' times are estimates
    continues: bool = False  # it goes on from an earlier piece of the same hypothesis, so needs no space
    # For the fields of the same names in its segments.
    seek: int = 0
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


def unfinished_piece(hypothesis: Hypothesis) -> TextPiece:
    """Make a piece of the tokens that a stream may send before their hypothesis has ended."""
    return TextPiece(
        tokens=hypothesis.tokens,
        language=hypothesis.language.code,
        prompt_tokens=hypothesis.prompt_tokens,
        finished=False,
    )


def finished_piece(hypothesis: Hypothesis, first: int = 0, stop: int | None = None) -> TextPiece:
    """Make a piece of `tokens[first:stop]`, with timed words."""
    needs_estimates = bool(hypothesis.words) and not hypothesis.timed
    part = (_with_estimated_spans(hypothesis) if needs_estimates else hypothesis).part(first, stop)
    piece = TextPiece(
        tokens=hypothesis.tokens[first:stop],
        language=hypothesis.language.code,
        prompt_tokens=hypothesis.prompt_tokens,
        finished=True,
        continues=first > 0,
    )
    if not part.words:
        return piece
    return replace(
        piece,
        words=_timed_words(part),
        timed=not needs_estimates,
        seek=part.chunk.spans[0][0] // STEP_SAMPLES,
        temperature=part.temperature,
        avg_logprob=part.avg_logprob,
        compression_ratio=part.compression_ratio,
        no_speech_prob=part.no_speech_prob,
    )


def _with_estimated_spans(hypothesis: Hypothesis) -> Hypothesis:
    """Spread the text's bytes evenly over the speech, for a model that gives no times."""
    is_speech = hypothesis.chunk.is_speech
    steps = np.flatnonzero(is_speech) if is_speech.any() else np.arange(len(is_speech))
    offsets = np.cumsum([0, *(len(token.bytes) for token in hypothesis.tokens)])
    edges = (steps[offsets * (len(steps) - 1) // offsets[-1]] * STEP_SAMPLES).tolist()
    spans = zip(hypothesis.tokens, pairwise(edges), strict=True)
    return replace(hypothesis, tokens=tuple(token._replace(span=span) for token, span in spans))


def make_segments(piece: TextPiece, channel: int | None = None) -> list[Segment]:
    """Split a piece's words into segments, after each sentence and at each long pause."""
    if not piece.words:
        return []
    breaks = [index for index, pair in enumerate(pairwise(piece.words), start=1) if _is_break(*pair)]
    remaining_tokens = iter(piece.tokens)
    segments = []
    for first, stop in pairwise([0, *breaks, len(piece.words)]):
        words = piece.words[first:stop]
        tokens = list(islice(remaining_tokens, sum(word.token_count for word in words)))
        segments.append(
            Segment(
                text="".join(word.word for word in words),
                start=words[0].start,
                end=words[-1].end,
                channel=channel,
                language=piece.language,
                words=list(words),
                tokens=[token.id for token in tokens],
                logprobs=[TokenLogprob(token.bytes, token.logprob) for token in tokens],
                seek=piece.seek,
                temperature=piece.temperature,
                avg_logprob=piece.avg_logprob,
                compression_ratio=piece.compression_ratio,
                no_speech_prob=piece.no_speech_prob,
            )
        )
    return segments


def _is_break(before: Word, after: Word) -> bool:
    return ends_sentence(before.word) or after.start - before.end >= PAUSES.segment_break_seconds


def _timed_words(hypothesis: Hypothesis) -> tuple[Word, ...]:
    chunk = hypothesis.chunk
    spans = [
        _spoken_span(chunk, hypothesis.word_start(word), hypothesis.word_end(word))
        for word in hypothesis.words
    ]
    origins = chunk.on_timeline(np.array([start for start, _ in spans])).tolist()
    return tuple(
        Word(
            word=word.text,
            start=to_seconds(origin),
            end=to_seconds(origin + stop - start),
            probability=fmean(map(math.exp, hypothesis.logprobs[word.first : word.spoken_stop])),
            token_count=word.stop - word.first,
        )
        for word, origin, (start, stop) in zip(hypothesis.words, origins, spans, strict=True)
    )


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
    margin = PAUSES.margin_samples
    return max(start, int(longest[0]) - margin), min(stop, int(longest[-1]) + margin)


def join_sentences(parts: Iterable[Segment]) -> list[Segment]:
    """Make whole again the sentences that a live session committed a few words at a time."""
    segments: list[Segment] = []
    for part in parts:
        if (
            not segments
            or segments[-1].language != part.language
            or _is_break(segments[-1].words[-1], part.words[0])
        ):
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
