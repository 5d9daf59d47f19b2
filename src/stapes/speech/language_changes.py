"""Following a recording from one language to the next.

The model scores the languages of each stretch of speech while it transcribes a window, at little cost. Only
where those scores suggest a change is the audio heard again by itself, to confirm it.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from stapes.audio.chunking import AudioChunk, Span, best_pause, speech_stretches
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import (
    UNKNOWN_LANGUAGE,
    Group,
    Hypothesis,
    Language,
    LanguageScores,
    Recognizer,
)


@dataclass(frozen=True)
class LanguagePolicy:
    """When the language changes. Evidence is the log of how much likelier one language is than another."""

    # A stretch that is judged by itself lies between pauses this long, and has this much speech.
    min_pause_samples: int = SAMPLE_RATE // 5
    min_speech_samples: int = SAMPLE_RATE
    # Within a window the scores lean towards its main language, so either of these is enough for a check.
    suggested_probability: float = 0.5
    suggested_evidence: float = 2.5
    # Asked of the audio by itself. An accent, or a language that the model knows badly, gives less.
    new_evidence: float = 3.5
    new_probability: float = 0.5
    expected_evidence: float = 1.0  # for a language that the recording has had, or that the caller listed
    # A first language under `sure` is a guess. If its text is doubtful, one over `second` is tried as well.
    sure_probability: float = 0.7
    second_probability: float = 0.1
    # A language that was taken at less than this has a speaker who misleads the model, as a strong accent
    # does. Leaving it takes more speech.
    misleading_probability: float = 0.25
    misleading_speech_samples: int = 2 * SAMPLE_RATE
    min_probability: float = 1e-6  # bounds the evidence against a language that has no score


LANGUAGES = LanguagePolicy()


class LanguagePart(NamedTuple):
    chunk: AudioChunk
    language: Language


def likeliest(scores: LanguageScores) -> Language:
    return Language(*max(scores.items(), key=lambda item: item[1])) if scores else UNKNOWN_LANGUAGE


def evidence_against(scores: LanguageScores, code: str) -> float:
    """Return how much the scores favour their likeliest language over `code`."""
    if not scores:
        return 0.0
    unlisted = 1 - sum(scores.values())
    return math.log(max(scores.values()) / max(scores.get(code, unlisted), LANGUAGES.min_probability))


def language_spans(chunk: AudioChunk, min_speech: int = LANGUAGES.min_speech_samples) -> tuple[Span, ...]:
    """Divide the chunk in the middle of each pause between two stretches of speech."""
    stretches = speech_stretches(chunk, LANGUAGES.min_pause_samples, min_speech)
    cuts = [(before[1] + after[0]) // 2 for before, after in pairwise(stretches)]
    return tuple(pairwise([0, *cuts, chunk.num_samples]))


def suggested_languages(scores: Sequence[LanguageScores], current: str | None) -> list[str | None]:
    """Choose a language for each span. One with no clear favourite keeps the language before it."""
    codes = []
    for own in scores:
        best = likeliest(own)
        if (
            current is None
            or best.probability >= LANGUAGES.suggested_probability
            or evidence_against(own, current) >= LANGUAGES.suggested_evidence
        ):
            current = best.code
        codes.append(current)
    return codes


class LanguageHistory(NamedTuple):
    """All that a tracker knows between two turns."""

    current: Language
    expected: frozenset[str | None]


class LanguageTracker:
    """The languages of one channel so far.

    Its windows are decoded side by side, but consult it in their order, so that timing changes no result.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        candidates: tuple[str, ...],
        group: Group,
        first: Language,
        first_turn: int = 0,
    ) -> None:
        self._recognizer = recognizer
        self._candidates = candidates
        self._group = group
        self.current = first
        self._expected = {first.code, *candidates}
        self._next_turn = first_turn
        self._turn_ended = asyncio.Condition()
        self.history: dict[int, LanguageHistory] = {}  # after each turn, until the caller takes it

    def skip_turn(self, history: LanguageHistory) -> None:
        """Take the outcome of the next turn from an earlier run."""
        self.current, self._expected = history.current, set(history.expected)
        self._next_turn += 1

    @asynccontextmanager
    async def turn(self, index: int) -> AsyncIterator[None]:
        """Wait until every earlier window has had its turn."""
        async with self._turn_ended:
            await self._turn_ended.wait_for(lambda: self._next_turn == index)
            yield
            self.history[index] = LanguageHistory(self.current, frozenset(self._expected))
            self._next_turn += 1
            self._turn_ended.notify_all()

    def settle(self, language: Language) -> None:
        """Take the first language that a window finds."""
        if self.current.code is None:
            self._change_to(language)

    async def split(self, first: Hypothesis, spans: Sequence[Span]) -> list[LanguagePart]:
        """Cut a window where its language changes. `first` is its first attempt, which scored the `spans`."""
        chunk = first.chunk
        self.settle(first.language)
        if first.span_languages:
            suggested = suggested_languages(first.span_languages, self.current.code)
        else:
            spans, suggested = [(0, chunk.num_samples)], [first.language.code or self.current.code]
        if set(suggested) == {self.current.code}:
            return [LanguagePart(chunk, self.current)]

        changes = [start for (start, _), (a, b) in zip(spans[1:], pairwise(suggested), strict=True) if a != b]
        bounds = [0, *(_quietest_near(chunk, position) for position in changes), chunk.num_samples]
        runs = []
        for span, (code, _) in zip(pairwise(bounds), groupby(suggested), strict=True):
            if code != self.current.code:
                await self._change_if_confirmed(chunk.part(*span))
            runs.append((span, self.current))
        parts = []
        for language, group in groupby(runs, lambda run: run[1]):
            own = [span for span, _ in group]
            parts.append(LanguagePart(chunk.part(own[0][0], own[-1][1]), language))
        return parts

    async def _change_if_confirmed(self, chunk: AudioChunk) -> None:
        assert self.current.code is not None
        misleads = self.current.probability < LANGUAGES.misleading_probability
        min_speech = LANGUAGES.misleading_speech_samples if misleads else LANGUAGES.min_speech_samples
        if chunk.speech_seconds(0, chunk.num_samples) * SAMPLE_RATE < min_speech:
            return
        scores = await self._recognizer.detect_language(chunk, self._candidates, self._group)
        best, evidence = likeliest(scores), evidence_against(scores, self.current.code)
        if best.code in self._expected:
            is_confirmed = evidence >= LANGUAGES.expected_evidence
        else:
            is_confirmed = (
                evidence >= LANGUAGES.new_evidence and best.probability >= LANGUAGES.new_probability
            )
        if is_confirmed:
            self._change_to(best)

    def _change_to(self, language: Language) -> None:
        self.current = language
        self._expected.add(language.code)


def _quietest_near(chunk: AudioChunk, position: int) -> int:
    leeway = LANGUAGES.min_pause_samples // 2
    return best_pause(chunk, position - leeway, position + leeway)
