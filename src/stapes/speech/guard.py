"""Signs that a window's text should not be trusted."""

from statistics import fmean

_LOW_LOGPROB = -1.0
_LONGEST_PERIOD = 56
# Streams stay this many tokens behind, so that a retry can still take back a bad ending.
_HELD_TOKENS = 3
_RECENT_TOKENS = 6


def _repeating_tails(tokens: list[int]) -> list[tuple[int, int]]:
    """(period, length) of each tail that says the same thing at least twice."""
    tails = []
    for period in range(1, min(len(tokens) // 2, _LONGEST_PERIOD) + 1):
        length = period
        while length < len(tokens) and tokens[-1 - length] == tokens[period - 1 - length]:
            length += 1
        if length >= 2 * period:
            tails.append((period, length))
    return tails


def ends_in_loop(tokens: list[int]) -> bool:
    """Four rounds and 32 tokens of the same thing. People rarely say that."""
    return any(length >= max(4 * period, 32) for period, length in _repeating_tails(tokens))


def is_unsure(logprobs: list[float]) -> bool:
    return bool(logprobs) and fmean(logprobs) < _LOW_LOGPROB


def trusted_length(tokens: list[int], logprobs: list[float]) -> int:
    """How many tokens of an unfinished window may be delivered."""
    if is_unsure(logprobs) or is_unsure(logprobs[-_RECENT_TOKENS:]):
        return 0
    repeated = max((length - period for period, length in _repeating_tails(tokens)), default=0)
    return max(len(tokens) - max(_HELD_TOKENS, repeated), 0)
