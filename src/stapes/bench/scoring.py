"""Word and character error rates."""

import re
from collections.abc import Sequence
from unicodedata import category, normalize

import jiwer
from whisper_normalizer.english import EnglishTextNormalizer

from stapes.audio.manifest import Clip
from stapes.utils.languages import WRITTEN_WITHOUT_SPACES

_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Han
_normalise_english = EnglishTextNormalizer()


def error_rates(clips: Sequence[Clip], hypotheses: Sequence[str]) -> dict[str, float]:
    """`wer` over the clips that are scored by word and `cer` over the others, where there is a reference."""
    rates = {}
    for name, by_character in (("wer", False), ("cer", True)):
        indices = [
            index
            for index, clip in enumerate(clips)
            if clip.text is not None and _is_scored_by_character(clip) == by_character
        ]
        if any(_normalise(clips[i].text or "", clips[i]).strip() for i in indices):
            rates[name] = error_rate([clips[i] for i in indices], [hypotheses[i] for i in indices])
    return rates


def error_rate(clips: Sequence[Clip], hypotheses: Sequence[str]) -> float:
    """Edits per hundred reference words, or characters in languages written without spaces.

    Edits are pooled over all clips, so that a short clip weighs no more than its words.
    """
    if len(clips) != len(hypotheses):
        raise ValueError(f"{len(clips)} references but {len(hypotheses)} hypotheses")
    expected = [_normalise(clip.text or "", clip) for clip in clips]
    if not any(text.strip() for text in expected):
        raise ValueError("the references hold no words")
    actual = [_normalise(text, clip) for clip, text in zip(clips, hypotheses, strict=True)]
    return 100 * float(jiwer.wer(expected, actual))


def _is_scored_by_character(clip: Clip) -> bool:
    """Whether its language has no spaces.

    The script counts too, since a data set that names no language is taken for English.
    """
    letters = [c for c in clip.text or "" if c.isalpha()]
    unspaced = len(_UNSPACED_SCRIPT.findall("".join(letters)))
    return clip.language in WRITTEN_WITHOUT_SPACES or 2 * unspaced > len(letters)


def _normalise(text: str, clip: Clip) -> str:
    by_character = _is_scored_by_character(clip)
    if clip.language == "en" and not by_character:
        return str(_normalise_english(text))
    # Whisper's own normaliser for other languages also drops marks, which are Hindi's and Thai's vowels.
    text = "".join(" " if category(c)[0] in "PS" else c for c in normalize("NFKC", text).lower())
    return " ".join("".join(text.split()) if by_character else text.split())
