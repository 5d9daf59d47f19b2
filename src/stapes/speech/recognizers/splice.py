"""Going on from text that is final, for a model that transcribes the whole chunk afresh.

A transducer could be fed that text and started at its end. But a token's row differs from pass to pass, and a
start that is one row off repeats or loses a word.
"""

from collections.abc import Sequence

from stapes.audio.chunking import Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Token
from stapes.speech.words import letters_of, split_words

# Two passes time the same token at most this far apart.
_TOLERANCE_SAMPLES = SAMPLE_RATE * 3 // 10


def tokens_after(prefix: Sequence[Token], fresh: Sequence[Token]) -> list[Token]:
    """Return the `fresh` tokens that follow the prefix, with none timed before its end."""
    if not prefix:
        return list(fresh)
    end = _span(prefix[-1])[1]
    return [
        token._replace(span=(max(_span(token)[0], end), max(_span(token)[1], end)))
        for token in fresh[_num_replaced(prefix, fresh) :]
    ]


def _num_replaced(prefix: Sequence[Token], fresh: Sequence[Token]) -> int:
    if [token.id for token in fresh[: len(prefix)]] == [token.id for token in prefix]:
        return len(prefix)
    prefix_words = split_words([token.bytes for token in prefix])
    if not prefix_words:
        return 0
    last = prefix_words[-1]
    start, stop = _span(prefix[last.first])[0], _span(prefix[last.spoken_stop - 1])[1]
    words = split_words([token.bytes for token in fresh])
    distances = {
        word: abs(_span(fresh[word.first])[0] - start)
        for word in words
        if letters_of(word.text) == letters_of(last.text)
    }
    if distances and min(distances.values()) <= _TOLERANCE_SAMPLES:
        same = min(distances, key=distances.__getitem__)
        return same.stop if last.has_punctuation_after else same.spoken_stop
    # The model now hears that word differently. Whatever lies mostly after it is new.
    later = (
        word
        for word in words
        if _span(fresh[word.first])[0] + _span(fresh[word.spoken_stop - 1])[1] > 2 * stop
    )
    return next((word.first for word in later), len(fresh))


def _span(token: Token) -> Span:
    assert token.span is not None
    return token.span
