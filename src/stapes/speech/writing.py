"""Getting text written as it was asked for: Chinese in one script, and a translation in English."""

import asyncio
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import Hypothesis, OnPartial, Recognizer, RecognizeRequest
from stapes.speech.words import ends_sentence
from stapes.utils.languages import CHINESE_LANGUAGES, Script

# OpenCC's conversions, in order. Models mix the scripts, so simplified text is reached through traditional:
# a direct conversion would either keep Taiwan's forms, or take simplified characters for them.
_CONVERSIONS: dict[Script, tuple[str, ...]] = {
    "simplified": ("s2tw", "tw2s"),
    "traditional": ("s2tw",),
    "hong_kong": ("s2hk",),
}
# How much likelier, as a logarithm, the spoken language must make a sentence. A foreign name gives less.
_UNTRANSLATED_EVIDENCE = 10.0


async def recognize_as_asked(
    recognizer: Recognizer, request: RecognizeRequest, on_partial: OnPartial | None = None
) -> Hypothesis:
    """Recognize the chunk, and put right the two ways in which a model disregards the request.

    A prompt in the spoken language makes it go on in that language, so such a translation is made again
    without the prompt. The partial results are not put right; see `may_be_rewritten`.
    """
    hypothesis = await recognizer.recognize(request, on_partial)
    is_at_risk = _translates_with_prompt(request.options) and hypothesis.had_context
    if is_at_risk and await asyncio.to_thread(is_untranslated, hypothesis):
        bare = replace(request, context=request.context.without_text(), draft=())
        hypothesis = await recognizer.recognize(bare)
    return in_script(hypothesis, request.options.script)


def may_be_rewritten(options: TranscriptionOptions) -> bool:
    """Say whether the result of `recognize_as_asked` may differ from its partial results."""
    return options.script is not None or _translates_with_prompt(options)


def _translates_with_prompt(options: TranscriptionOptions) -> bool:
    return options.task == "translate" and bool(options.prompt or options.hotwords)


def in_script(hypothesis: Hypothesis, script: Script | None) -> Hypothesis:
    """Write Chinese text in `script`. The tokens keep their ids, their times and their lengths in bytes."""
    if script is None or hypothesis.language.code not in (*CHINESE_LANGUAGES, None):
        return hypothesis
    text = b"".join(token.bytes for token in hypothesis.tokens).decode(errors="surrogateescape")
    # An unfinished character is no valid text, so a question mark stands in for each of its bytes.
    converted = text.encode(errors="replace").decode()
    for name in _CONVERSIONS[script]:
        converted = _converter(name).convert(converted)
    if len(converted) != len(text):
        return hypothesis
    data = "".join(map(_same_length, text, converted)).encode(errors="surrogateescape")
    bounds = pairwise(accumulate((len(token.bytes) for token in hypothesis.tokens), initial=0))
    tokens = (
        token._replace(bytes=data[a:b]) for token, (a, b) in zip(hypothesis.tokens, bounds, strict=True)
    )
    return replace(hypothesis, tokens=tuple(tokens))


def _same_length(old: str, new: str) -> str:
    """Take the new character if it has the three bytes of nearly all Chinese ones, as the old has."""
    return new if len(old.encode(errors="replace")) == len(new.encode()) == 3 else old


@cache
def _converter(name: str) -> Any:
    from opencc import OpenCC

    return OpenCC(name)


def is_untranslated(hypothesis: Hypothesis) -> bool:
    """Say whether a translation has a sentence in the spoken language. The first call takes a second."""
    import py3langid

    sentences = [""]
    for word in hypothesis.words:
        sentences[-1] += word.text
        if ends_sentence(word.text):
            sentences.append("")
    for sentence in filter(None, sentences):
        scores = dict(py3langid.rank(sentence))
        spoken = scores.get(hypothesis.language.code, max(scores.values()))
        if spoken - scores["en"] > _UNTRANSLATED_EVIDENCE:
            return True
    return False
