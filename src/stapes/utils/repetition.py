"""Detecting repetition loops at the end of a sequence of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

# The longest phrase that is looked for, in tokens. A higher limit finds longer loops, and makes each check
# slower.
_MAX_PERIOD_TOKENS = 56


class Repeat(NamedTuple):
    """A phrase that is repeated up to the end of a sequence."""

    period: int  # the phrase's tokens
    length: int  # the tokens of all its repetitions together


def repeating_tails(tokens: Sequence[int | None]) -> list[Repeat]:
    """Find each ending that repeats one phrase at least twice, shortest phrase first."""
    tails = []
    for period in range(1, min(len(tokens) // 2, _MAX_PERIOD_TOKENS) + 1):
        length = period
        while length < len(tokens) and tokens[-1 - length] == tokens[period - 1 - length]:
            length += 1
        if length >= 2 * period:
            tails.append(Repeat(period, length))
    return tails
