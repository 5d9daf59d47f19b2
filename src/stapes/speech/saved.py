"""Reading a saved verbose_json back into a transcript, also after someone has corrected its text."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from stapes.config.validation import ListOf, Range, Schema, Text
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import Task
from stapes.speech.transcript import Segment, Skipped, Transcript, Word, written_language
from stapes.speech.words import split_words, takes_space
from stapes.utils.languages import language_code

_Seconds = Annotated[float, Range(0, 10**7)]
_Index = Annotated[int, Range(0, 999)]


class _Saved(Schema):
    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        """Other servers add keys of their own."""


class _Stretch(_Saved):
    start: _Seconds
    end: _Seconds
    channel: _Index | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"has a start of {self.start} after its end of {self.end}")
        return self


class _Word(_Stretch):
    word: Text
    probability: float = 1.0


class _Segment(_Stretch):
    text: Text
    words: ListOf[_Word] | None = None
    speaker: Annotated[str, Field(pattern=r"^SPK\d{1,3}$")] | None = None
    speaker_name: Text = ""
    language: Text | None = None
    tokens: ListOf[int] = Field(default_factory=list)
    seek: int = 0
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class _Transcript(_Saved):
    segments: ListOf[_Segment]
    words: ListOf[_Word] = Field(default_factory=list)
    text: Text = ""
    task: Task = "transcribe"
    language: Text = ""
    duration: _Seconds = 0.0
    skipped: ListOf[_Stretch] = Field(default_factory=list)
    warnings: ListOf[Text] = Field(default_factory=list)


def read_verbose_json(data: bytes | str) -> Transcript:
    """The segments' `text` decides the words. Their times come from `words`, as far as those match."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"it is not valid JSON: {error}") from None
    if not isinstance(content, dict) or "segments" not in content:
        raise InvalidRequestError("it has no segments; save the transcript in the format verbose_json")
    saved = _Transcript.parse(content)
    language = language_code(saved.language) if saved.language else None
    ordered = sorted(saved.segments, key=lambda segment: segment.start)
    # OpenAI lists the words beside the segments, and not in them.
    starts, loose_words = [segment.start for segment in ordered], [list[_Word]() for _ in ordered]
    for word in saved.words if ordered else ():
        loose_words[max(bisect_right(starts, (word.start + word.end) / 2) - 1, 0)].append(word)
    timed = [(each, each.words or loose) for each, loose in zip(ordered, loose_words, strict=True)]
    segments = [_segment(each, words, language) for each, words in timed if each.text.strip()]

    text, warnings = joined_text(segments, saved.task), list(saved.warnings)
    if saved.text and _letters(saved.text) != _letters(text):
        warnings.append("`text` differs from the text of the segments, which is what was used")
    if any(each.text.strip() and not words for each, words in timed):
        warnings.append("some segments have no `words`, so the times within them are estimated")
    return Transcript(
        text=text,
        language=language,
        duration=max([saved.duration, *(segment.end for segment in segments)]),
        task=saved.task,
        segments=segments,
        timed=True,  # If its times were estimates, one of its warnings says so.
        skipped=[Skipped(start=gap.start, end=gap.end, channel=gap.channel) for gap in saved.skipped],
        tokens=[token for segment in segments for token in segment.tokens],
        prompt_tokens=0,
        warnings=list(dict.fromkeys(warnings)),
        finish_reason="stop",
    )


def joined_text(segments: Sequence[Segment], task: Task) -> str:
    spaces = (
        " "
        if after.text[0].isspace() or takes_space(before.text, written_language(task, before.language))
        else ""
        for before, after in pairwise(segments)
    )
    return "".join(space + each.text.strip() for space, each in zip(["", *spaces], segments, strict=False))


def _segment(saved: _Segment, words: Sequence[_Word], language: str | None) -> Segment:
    timed = [word for word in words if word.word.strip()]
    whole = _Word(word=saved.text, start=saved.start, end=saved.end)
    return Segment(
        text=saved.text,
        start=saved.start,
        end=saved.end,
        channel=saved.channel,
        speaker=int(saved.speaker.removeprefix("SPK")) if saved.speaker else None,
        speaker_name=" ".join(saved.speaker_name.split()) or None,
        language=saved.language or language,
        words=_same_words(saved.text, timed) or _changed_words(saved.text, timed or [whole]),
        tokens=saved.tokens,
        logprobs=[],
        seek=saved.seek,
        temperature=saved.temperature,
        avg_logprob=saved.avg_logprob,
        compression_ratio=saved.compression_ratio,
        no_speech_prob=saved.no_speech_prob,
    )


def _letters(text: str) -> str:
    return "".join(text.split())


def _same_words(text: str, saved: Sequence[_Word]) -> list[Word]:
    """The saved words with the spaces that they have in `text`, or none if they do not make it up."""
    if _letters("".join(word.word for word in saved)) != _letters(text):
        return []
    ends = [match.end() for match in re.finditer(r"\S", text)]
    cuts = [0, *(ends[count - 1] for count in accumulate(len(_letters(word.word)) for word in saved))]
    return [
        Word(
            word=text[first:stop], start=word.start, end=word.end, probability=word.probability, token_count=0
        )
        for word, (first, stop) in zip(saved, pairwise(cuts), strict=True)
    ]


def _changed_words(text: str, saved: Sequence[_Word]) -> list[Word]:
    """Split `text` anew. Its letters take the times of the saved ones that they match or replace."""
    old = [_letters(word.word) for word in saved]
    new = [word.text for word in split_words([part.encode() for part in re.findall(r"\s*\S", text)])]
    spans = [np.linspace(word.start, word.end, len(own) + 1) for word, own in zip(saved, old, strict=True)]
    starts, ends = np.concatenate([span[:-1] for span in spans]), np.concatenate([span[1:] for span in spans])
    letters = _letters(text)
    places = np.empty(len(letters), int)
    for _, first, stop, new_first, new_stop in SequenceMatcher(
        None, "".join(old), letters, False
    ).get_opcodes():
        places[new_first:new_stop] = np.linspace(first, max(stop - 1, first), new_stop - new_first).round()
    places = places.clip(max=len(starts) - 1)
    bounds = pairwise(accumulate((len(_letters(word)) for word in new), initial=0))
    return [
        Word(
            word=word,
            start=round(float(starts[places[first]]), 3),
            end=round(float(ends[places[stop - 1]]), 3),
            probability=1.0,
            token_count=0,
        )
        for word, (first, stop) in zip(new, bounds, strict=True)
    ]
