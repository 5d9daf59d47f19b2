"""Finding where tokens say the same thing again and again."""

from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_PERIOD = 56


class Repeat(NamedTuple):
    period: int
    length: int  # of all rounds together


def repeating_tails(tokens: Sequence[int | None]) -> list[Repeat]:
    """Each tail that says the same thing at least twice, shortest period first."""
    tails = []
    for period in range(1, min(len(tokens) // 2, _LONGEST_PERIOD) + 1):
        length = period
        while length < len(tokens) and tokens[-1 - length] == tokens[period - 1 - length]:
            length += 1
        if length >= 2 * period:
            tails.append(Repeat(period, length))
    return tails
