"""Going on from text that is final, for a model that transcribes the whole chunk afresh.

A transducer could be fed that text and started at its end. But a token's row differs from pass to pass, and a
start that is one row off repeats or loses a word.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher

from stapes.audio.chunking import Span
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Token
from stapes.speech.words import letters_of, split_words

# A word near the end of a chunk is timed early, so a later pass may place it up to this far after that end.
_TOLERANCE_SAMPLES = SAMPLE_RATE * 2 // 5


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
    end = _span(prefix[last.spoken_stop - 1])[1]
    words = split_words([token.bytes for token in fresh])
    early = [word for word in words if _span(fresh[word.first])[0] < end + _TOLERANCE_SAMPLES]
    ours, theirs = ([letters_of(word.text) for word in each] for each in (prefix_words, early))
    *blocks, _ = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    matched = blocks[-1].b + blocks[-1].size if blocks else 0
    if blocks and blocks[-1].a + blocks[-1].size == len(ours):
        return words[matched - 1].stop if last.has_punctuation_after else words[matched - 1].spoken_stop
    # The model now hears the last words differently. Whatever lies mostly after them is new.
    for word in words[matched:]:
        if (_span(fresh[word.first])[0] + _span(fresh[word.spoken_stop - 1])[1]) / 2 > end:
            return word.first
    return len(fresh)


def _span(token: Token) -> Span:
    assert token.span is not None
    return token.span
