"""Recognising the words that Qwen2-Audio puts around a transcript.

Whatever it is told, the Instruct model tends to answer `The original content of this audio is: '...'`, and it
varies the wording. So a lead-in is known by its vocabulary, its subject and its punctuation together.
"""

import codecs
import re

from stapes.models.interfaces import Opening
from stapes.utils.languages import CHINESE_NAMES, LANGUAGE_NAMES

_ENGLISH = """
    a are as audio clip complete content exact file follows for from full given here here's in into is of
    original person phrase provided reads recording said says segment sentence speaker speech spoken states
    text the this to transcribed transcript transcription translated translates translation uttered verbatim
    word words
"""
_CHINESE = (
    "这 段 个 该 以下 音频 语音 录音 的 中 里 原始 文本 文字 内容 转写 转录 翻译 成 结果 说 是 为 如下 英语"
)
_SPACED_WORDS = {*_ENGLISH.split(), *(name.lower() for name in LANGUAGE_NAMES.values())}
_UNSPACED_WORDS = {*_CHINESE.split(), *CHINESE_NAMES.values()}
_WORD_PREFIXES = {word[:end] for word in _SPACED_WORDS | _UNSPACED_WORDS for end in range(len(word) + 1)}


def _any_of(words: set[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_LEAD_IN = re.compile(
    rf"\s*(?:(?:(?:{_any_of(_SPACED_WORDS)})\b|{_any_of(_UNSPACED_WORDS)}),?\s*)*", re.IGNORECASE
)
_COLON = re.compile("[:\uff1a]\\s*")
# With this subject, a colon and then a quotation mark make a lead-in.
_ABOUT_AUDIO = re.compile(
    "audio|transcri|translat|spoken|speech content|音频|语音|转写|转录|翻译", re.IGNORECASE
)
# With this one, either of the two does, since hardly anyone begins to speak so.
_UNMISTAKABLE = re.compile(
    r"((original content|transcription) of (the|this) (audio|speech) is"
    r"|(audio|speech),? transcribed (verbatim|word for word),? is"
    r"|(音频|语音)的原始(文本)?内容[是为])\s*$",
    re.IGNORECASE,
)
# A full stop after the closing mark belongs to the model's own sentence.
_SINGLE, _DOUBLE, _CORNER = (
    re.compile(f"\\s*[{marks}][.\u3002]?\\s*\\Z") for marks in ("'\u2019", '"\u201d', "\u300d")
)
_CLOSINGS = {"'": _SINGLE, "\u2018": _SINGLE, '"': _DOUBLE, "\u201c": _DOUBLE, "\u300c": _CORNER}
# Longer than any lead-in. It bounds how long a stream can be held back.
_MAX_LEAD_IN_BYTES = 160

_TAG = re.compile(rb"\s*<\|[a-z]{2,3}\|>")
_TAG_PREFIX = re.compile(rb"\s*(<(\|([a-z]{1,3}\|?)?)?)?")


class LeadIn:
    """The Instruct model's sentence before a transcript."""

    def opening(self, answer: bytes, *, ended: bool) -> Opening | None:
        # The last character may be unfinished, and what cannot be decoded is no part of a lead-in.
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(answer[:_MAX_LEAD_IN_BYTES])
        may_grow = not ended and len(answer) < _MAX_LEAD_IN_BYTES
        words = _LEAD_IN.match(text)
        assert words is not None  # It matches the empty text.
        lead_in, rest = words[0], text[words.end() :]
        if colon := _COLON.match(rest):
            rest = rest[colon.end() :]
        if may_grow and (not rest or (not colon and rest.lower() in _WORD_PREFIXES)):
            return None

        closing = _CLOSINGS.get(rest[:1])
        if _UNMISTAKABLE.search(lead_in):
            is_wrapper = bool(colon or closing)
        else:
            is_wrapper = bool(colon and closing and _ABOUT_AUDIO.search(lead_in))
        if not is_wrapper:
            return Opening()
        transcript = rest[1:] if closing else rest
        return Opening(len(text.removesuffix(transcript).encode()), closing)


class LanguageTag:
    """The base model's `<|en|>` before a transcript, for a tokenizer that spells it out as text."""

    def opening(self, answer: bytes, *, ended: bool) -> Opening | None:
        if tag := _TAG.match(answer):
            return Opening(tag.end())
        return None if not ended and _TAG_PREFIX.fullmatch(answer) else Opening()
