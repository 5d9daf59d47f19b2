"""Text that goes on from a prefix has every word once, however the second pass hears the first words."""

import zlib

import pytest

from stapes.speech.recognizers.base import Token
from stapes.speech.recognizers.splice import tokens_after


def tokens(text, late=0):
    """Pieces are parted by bars. Each takes a quarter of a second, but punctuation takes no time."""
    made, position = [], late
    for piece in text.encode().split(b"|"):
        span = (position, position := position + (4000 if piece.strip().isalpha() else 0))
        made.append(Token(zlib.crc32(piece), piece, -0.1, span))
    return made


@pytest.mark.parametrize("late", [0, 1500])
@pytest.mark.parametrize(
    ("prefix", "fresh", "added"),
    [
        (" a| shop| boy", " a| shop| boy| was", " was"),
        (" a| shop| boy", " A| chop| Boy| was", " was"),
        (" a| shop| boy", " A| shop| boy|,| was", ", was"),
        (" a| shop| boy|.", " A| shop| boy|,| was", " was"),
        (" a| shop| boy", " a| shop| toy| was", " was"),
        (" a| shop| boy", " a| sh|opb|oy| was", " was"),
        (" a| shop| boy", " a", ""),
        (" she| had", " he| had| had| enough", " had enough"),
        (" the| cat| and| the", " the| cat| an| a| dog", " dog"),
    ],
)
def test_what_follows_the_prefix(prefix, fresh, added, late):
    rest = tokens_after(tokens(prefix), tokens(fresh, late))
    assert b"".join(token.bytes for token in rest).decode() == added
    assert all(token.span[0] >= tokens(prefix)[-1].span[1] for token in rest)


def test_words_that_are_timed_later_than_before_do_not_come_again():
    rest = tokens_after(tokens(" make| inquiries| as| to"), tokens(" Make| inquiries| as| to| it", late=8000))
    assert [token.bytes for token in rest] == [b" it"]
