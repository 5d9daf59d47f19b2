"""The units of a subtitle, inside which it never breaks, and how good a break between two of them is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from unicodedata import category, east_asian_width

from stapes.speech.transcript import Word
from stapes.speech.words import ends_sentence, has_unspaced_script, letters_of

_CLAUSE_END = re.compile("[,;:\u2014\u3001\uff0c\uff1a\uff1b\u060c]\\W*$")
# English words that begin a clause, and those that belong with the word after them.
_OPENERS = re.compile(
    "although|and|because|before|but|if|or|so|that|unless|until|when|where|whether|which|while|who"
)
_LEANERS = re.compile(f"a|an|at|by|for|from|his|i|in|my|of|on|our|the|their|to|with|your|{_OPENERS.pattern}")


@dataclass(frozen=True)
class BreakPolicy:
    """What a break is worth, in columns, against having the parts equally long."""

    sentence_end: int = 44
    clause_end: int = 28
    opener: int = 6
    leaner: int = -12
    pause_per_second: int = 20
    max_pause_seconds: float = 0.6  # a longer pause is worth no more


BREAKS = BreakPolicy()


@dataclass(frozen=True, slots=True)
class Unit:
    """A word with its punctuation."""

    text: str
    space: str  # before it, unless it begins a line
    columns: int
    start: int  # milliseconds
    end: int
    break_worth: float = 0.0  # of a break before it


def columns_of(text: str) -> int:
    """Measure text on a screen, where a wide character takes two columns and a combining mark none."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if category(c) != "Mn")


def one_line(text: str) -> str:
    """A line end in the text would end the cue."""
    return " ".join(text.replace("\0", "").split())


def make_units(words: Sequence[Word], language: str | None, max_columns: int) -> list[Unit]:
    units: list[Unit] = []
    for group in _whole_words(words, language, max_columns):
        spoken = "".join(word.word for word in group)
        if text := one_line(spoken):
            start, end = round(group[0].start * 1000), round(group[-1].end * 1000)
            space = " " if spoken[0].isspace() else ""
            worth = _break_worth(units[-1], text, start, language) if units else 0
            units.append(Unit(text, space, columns_of(text), start, end, worth))
    return units


def _break_worth(before: Unit, text: str, start: int, language: str | None) -> float:
    worth = BREAKS.pause_per_second * min(max(start - before.end, 0) / 1000, BREAKS.max_pause_seconds)
    if ends_sentence(before.text):
        return worth + BREAKS.sentence_end
    if _CLAUSE_END.search(before.text):
        return worth + BREAKS.clause_end
    if language == "en" and _LEANERS.fullmatch(letters_of(before.text)):
        return worth + BREAKS.leaner
    if language == "en" and _OPENERS.fullmatch(letters_of(text)):
        return worth + BREAKS.opener
    return worth


def _whole_words(words: Sequence[Word], language: str | None, max_columns: int) -> list[list[Word]]:
    """In scripts without spaces, a `Word` is only a token or so. Join those that make up a real one."""
    text = "".join(word.word for word in words)
    if not has_unspaced_script(text):
        return [[word] for word in words]
    breaks = _dictionary_breaks(text, language)
    groups: list[list[Word]] = []
    for word, position in zip(words, accumulate((len(word.word) for word in words), initial=0), strict=False):
        if not groups or word.word[:1].isspace() or position in breaks:
            groups.append([word])
        elif columns_of("".join(each.word for each in (*groups[-1], word)).strip()) > max_columns:
            groups.append([word])  # No line could hold it whole.
        else:
            groups[-1].append(word)
    return groups


def _dictionary_breaks(text: str, language: str | None) -> set[int]:
    """The positions between two words at which a line may also end. Japanese keeps its phrases whole."""
    from icu4py.breakers import LineBreaker, WordBreaker  # It maps 30 MB of dictionaries.

    words, lines = WordBreaker(text, "und"), LineBreaker(text, "ja@lw=phrase" if language == "ja" else "und")
    return set(accumulate(map(len, words))) & set(accumulate(map(len, lines)))
