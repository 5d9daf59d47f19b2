"""Exact corrections of whole words and phrases, in a finished transcript and in text that is still coming.

The text alone decides what matches, from left to right and the longest first. So a stream gives the same text
as a plain reply, and no correction is applied to another's result.
"""

import asyncio
import re
from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from stapes.speech.transcript import Delta, TokenLogprob, Transcript, Word
from stapes.speech.words import is_spaced_letter, split_words

# Where the middle of 3.5 or of "don't" would otherwise pass for the edge of a word.
_INSIDE = re.compile(r"(?<=\d)[.,:]\d|(?<=\d[.,:])\d|(?<=n)['\u2019]t|(?<=n['\u2019])t")
_UNDECIDED = (".", ",", ":", "'", "\u2019")  # after a match, until the next character is known
_CONTEXT = 2  # the characters before an edge that decide it


class _Match(NamedTuple):
    start: int
    stop: int
    text: str


class Corrections:
    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._right = dict(pairs)
        self._wrong = sorted(self._right)

    def find(self, text: str, start: int = 0, *, ended: bool = True) -> tuple[list[_Match], int]:
        """Return the matches from `start` on, and how far the text is settled whatever follows it."""
        matches: list[_Match] = []
        if not self._wrong:
            return matches, len(text)
        while start < len(text):
            stop, is_open = self._longest_at(text, start) if _is_edge(text, start) else (None, False)
            if is_open and not ended:
                break
            if stop:
                matches.append(_Match(start, stop, self._right[text[start:stop]]))
            start = stop or start + 1
        return matches, start

    def _longest_at(self, text: str, start: int) -> tuple[int | None, bool]:
        """Return the end of the longest match, and whether more text could change that."""
        longest, is_open, index = None, False, 0
        for stop in range(start + 1, len(text) + 1):
            part = text[start:stop]
            index = bisect_left(self._wrong, part, index)
            if index == len(self._wrong) or not self._wrong[index].startswith(part):
                return longest, is_open
            if self._wrong[index] == part and _is_edge(text, stop):
                longest, is_open = stop, text[stop:] in _UNDECIDED
        return longest, True


def _is_edge(text: str, position: int) -> bool:
    if not 0 < position < len(text):
        return True
    in_word = is_spaced_letter(text[position - 1]) and is_spaced_letter(text[position])
    return not (in_word or _INSIDE.match(text, position))


def _applied(text: str, matches: Sequence[_Match], start: int, stop: int) -> str:
    parts = []
    for match in matches:
        parts += [text[start : match.start], match.text]
        start = match.stop
    return "".join([*parts, text[start:stop]])


def _letters(text: str) -> int:
    """Count all but white space. In those, words and text agree on their places."""
    return len("".join(text.split()))


def _corrected_words(words: Sequence[Word], text: str, matches: Sequence[_Match]) -> list[list[Word]]:
    """Return what each word becomes. The first of a corrected phrase gets all the new words."""
    places = [found.start() for found in re.finditer(r"\S", text)]
    ends = [places[min(count, len(places)) - 1] + 1 for count in accumulate(_letters(w.word) for w in words)]
    # Matches that touch the same word are applied together.
    runs: list[tuple[int, int, list[_Match]]] = []
    for match in matches:
        first, last, own = bisect_right(ends, match.start), bisect_left(ends, match.stop), [match]
        if runs and first <= runs[-1][1]:
            first, _, earlier = runs.pop()
            own = [*earlier, match]
        runs.append((first, min(last, len(words) - 1), own))
    result = [[word] for word in words]
    for first, last, own in runs:
        old = words[first : last + 1]
        space = old[0].word[: len(old[0].word) - len(old[0].word.lstrip())]
        new = space + _applied(text, own, ends[first - 1] if first else 0, ends[last]).lstrip()
        result[first : last + 1] = [_spread(new, old), *[[]] * (last - first)]
    return result


def _spread(text: str, old: Sequence[Word]) -> list[Word]:
    """Split `text` into words that take the time of the `old` ones."""
    texts = [word.text for word in split_words([part.encode() for part in re.findall(r"\s*\S", text)])]
    if len(texts) == len(old):
        return [replace(word, word=new) for word, new in zip(old, texts, strict=True)]
    start, seconds = old[0].start, max(old[-1].end - old[0].start, 0)
    counts = list(accumulate(map(_letters, texts), initial=0))
    times = [round(start + seconds * count / counts[-1], 3) for count in counts]
    probability, tokens = min(word.probability for word in old), sum(word.token_count for word in old)
    return [
        Word(word=new, start=begin, end=end, probability=probability, token_count=0 if index else tokens)
        for index, (new, (begin, end)) in enumerate(zip(texts, pairwise(times), strict=True))
    ]


def corrected(transcript: Transcript, corrections: Corrections) -> Transcript:
    """Correct the text, the segments and the words. The tokens stay the model's own."""
    matches, end = corrections.find(transcript.text)
    if not matches:
        return transcript
    remaining = iter(_corrected_words(transcript.words, transcript.text, matches))
    segments = []
    for segment in transcript.segments:
        words = [new for _ in segment.words for new in next(remaining)]
        if words == segment.words:
            segments.append(segment)
        elif words:
            text = "".join(word.word for word in words)
            segments.append(replace(segment, text=text, words=words, start=words[0].start, end=words[-1].end))
    return replace(transcript, text=_applied(transcript.text, matches, 0, end), segments=segments)


class StreamCorrector:
    """Holds back text for as long as it may be the beginning of a match, with its words and tokens."""

    def __init__(self, corrections: Corrections) -> None:
        self._corrections = corrections
        self._before = self._held = ""
        self._words: list[Word] = []
        self._logprobs: list[TokenLogprob] = []

    def add(
        self,
        text: str,
        words: Sequence[Word] = (),
        logprobs: Sequence[TokenLogprob] = (),
        *,
        ended: bool = False,
    ) -> tuple[str, tuple[Word, ...], tuple[TokenLogprob, ...]]:
        """Take more text, with its words if it has any. Return what is final now."""
        self._held += text
        self._words += words
        self._logprobs += logprobs
        whole = self._before + self._held
        matches, settled = self._corrections.find(whole, len(self._before), ended=ended)
        # All or nothing, so that words and tokens need not be cut where the text is.
        if settled < len(whole):
            return "", (), ()
        start = len(self._before)
        own = [_Match(match.start - start, match.stop - start, match.text) for match in matches]
        parts = _corrected_words(self._words, self._held, own) if self._words else []
        released = _applied(whole, matches, start, settled), tuple(chain(*parts)), tuple(self._logprobs)
        self._before, self._held, self._words, self._logprobs = whole[-_CONTEXT:], "", [], []
        return released

    def preview(self, tail: str) -> str:
        """Return the held text and what may follow it, as they would be corrected."""
        whole = self._before + self._held + tail
        return _applied(
            whole, self._corrections.find(whole, len(self._before))[0], len(self._before), len(whole)
        )


def with_replacements(
    events: AsyncGenerator[Delta | Transcript], pairs: Sequence[tuple[str, str]]
) -> AsyncGenerator[Delta | Transcript]:
    """Correct a stream of deltas that ends with its transcript."""
    return _corrected_stream(events, Corrections(pairs)) if pairs else events


async def _corrected_stream(
    events: AsyncGenerator[Delta | Transcript], corrections: Corrections
) -> AsyncGenerator[Delta | Transcript]:
    stream, last = StreamCorrector(corrections), Delta("", (), 0, 0)
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                last = event
                text, _, logprobs = stream.add(event.text, logprobs=event.logprobs)
            else:
                text, _, logprobs = stream.add("", ended=True)
            if text:
                yield replace(last, text=text, logprobs=logprobs)
            if isinstance(event, Transcript):
                yield await asyncio.to_thread(corrected, event, corrections)
