"""Which tokens make up each word, and where sentences end."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unicodedata import category, east_asian_width

from stapes.utils.languages import WRITTEN_WITHOUT_SPACES

# Scripts that put no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_SENTENCE_END = re.compile("[.!?…\u3002\uff01\uff1f\u061f\u0964][\\W]*$")
_ABBREVIATION = re.compile(r"(?:\b[A-HJ-Z]|\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Sra?|Mme|Nr|vs)|\b\w\.\w)\.$")


class TokenWord(NamedTuple):
    """Tokens `first` to `stop`. Those from `spoken_stop` on are punctuation, which takes no time to say."""

    text: str
    first: int
    spoken_stop: int
    stop: int

    @property
    def has_punctuation_after(self) -> bool:
        return self.spoken_stop < self.stop


def split_words(token_bytes: Sequence[bytes]) -> tuple[TokenWord, ...]:
    """Group tokens into words. In scripts without spaces, a word is as few as give whole characters."""
    words: list[TokenWord] = []
    awaits_letters = False  # after an opening quotation mark, say
    for text, first, stop in _whole_characters(token_bytes):
        spoken = any(category(character)[0] in "LNM" for character in text)
        if words and (awaits_letters or not _begins_word(text, words[-1].text, spoken)):
            word = words[-1]
            spoken_stop = stop if spoken or awaits_letters else word.spoken_stop
            words[-1] = TokenWord(word.text + text, word.first, spoken_stop, stop)
            awaits_letters = awaits_letters and not spoken
        else:
            words.append(TokenWord(text, first, stop, stop))
            awaits_letters = not spoken
    if awaits_letters and len(words) > 1:  # Closing punctuation after a space, as in French.
        last = words.pop()
        words[-1] = words[-1]._replace(text=words[-1].text + last.text, stop=last.stop)
    return tuple(words)


def letters_of(word: str) -> str:
    """Return the word without case, spaces and punctuation, for comparing it with another."""
    return re.sub(r"\W", "", word).lower()


def takes_space(text: str, language: str | None) -> bool:
    """Say whether a space follows `text` before the next sentence. Without a language, its script decides."""
    if language is not None:
        return language not in WRITTEN_WITHOUT_SPACES
    last = text[-1]
    is_wide_punctuation = east_asian_width(last) in "WF" and not last.isalpha()
    return not (_UNSPACED.match(last) or is_wide_punctuation)


def has_unspaced_script(text: str) -> bool:
    return bool(_UNSPACED.search(text))


def is_spaced_letter(character: str) -> bool:
    """Say whether it is a letter, a mark or a digit, in a script in which two of those are in one word."""
    return category(character)[0] in "LNM" and not _UNSPACED.match(character)


def ends_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word)) and not _ABBREVIATION.search(word)


def _begins_word(text: str, previous: str, spoken: bool) -> bool:
    if text[0].isspace():  # French puts a space before some closing punctuation.
        return spoken or text.lstrip()[:1] not in tuple("!?:;»%.,…")
    if not spoken:  # An opening bracket or quotation mark begins a word where no space could show it.
        return category(text[0]) in ("Ps", "Pi") and (text[0] >= "\u3000" or bool(_UNSPACED.search(previous)))
    is_combining_mark = category(text[0])[0] == "M"
    return not is_combining_mark and bool(_UNSPACED.match(text) or _UNSPACED.search(previous))


def _whole_characters(token_bytes: Sequence[bytes]) -> Iterator[tuple[str, int, int]]:
    """Yield the shortest runs of tokens that give whole characters, as (text, first, stop)."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text, first = "", 0
    for index, data in enumerate(token_bytes):
        text += decoder.decode(data)
        if text and (not decoder.getstate()[0] or not any(token_bytes[index + 1 :])):
            yield text, first, index + 1
            text, first = "", index + 1
