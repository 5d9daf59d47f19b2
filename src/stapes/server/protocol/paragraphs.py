"""A job's text as it is edited: the request and the reply of /v1/audio/jobs/{id}/paragraphs."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from typing_extensions import TypedDict

from stapes.config.validation import ListOf, Range, Schema, Text
from stapes.server.protocol.base import doc

_MAX_LABEL_CHARS = 255
_MAX_SPEAKERS = 1000
_CONTROL_CHARACTERS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")


def without_controls(text: str) -> str:
    """A line end within a word or a name would begin a line of its own in a download."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def _label(text: str) -> str:
    if len(text) > _MAX_LABEL_CHARS:
        raise ValueError(f"must have at most {_MAX_LABEL_CHARS} characters")
    return " ".join(without_controls(text).split())


Label = Annotated[Text, AfterValidator(_label)]
_Seconds = Annotated[float, Range(0, 10**7)]
_Count = Annotated[int, Range(0)]


class ParagraphWord(TypedDict):
    word: Annotated[str, doc("with its punctuation, and the space before it")]
    start: float
    end: float
    probability: float


class Paragraph(TypedDict):
    start: Annotated[float, doc("in seconds; it also places a paragraph that has no words")]
    speaker: Annotated[int | None, doc("a place in `speakers`")]
    words: list[ParagraphWord]


class Edition(TypedDict):
    """All of a transcript that can be edited."""

    speakers: Annotated[list[str], doc("their names")]
    paragraphs: list[Paragraph]


class ParagraphsResponse(Edition):
    object: Literal["transcription.paragraphs"]
    revision: Annotated[int | None, doc("null while the job is unfinished, and this is the text so far")]
    languages: Annotated[list[str], doc("the codes of those that are spoken, the main one first")]
    warnings: list[str]
    awaits_speakers: Annotated[bool, doc("whether an unfinished job has yet to tell its speakers apart")]


class EditedWord(Schema):
    word: Annotated[Text, AfterValidator(without_controls)]
    start: _Seconds
    end: _Seconds
    probability: Annotated[float, Range(0, 1)] = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"has a start of {self.start} after its end of {self.end}")
        if not self.word.strip():
            raise ValueError("has an empty word")
        return self


class EditedParagraph(Schema):
    start: _Seconds
    speaker: Annotated[int, Range(0, _MAX_SPEAKERS - 1)] | None = None
    words: ListOf[EditedWord]


class Change(Schema):
    """Puts `paragraphs` in the place of `count` paragraphs, from the one at `index` on."""

    index: _Count
    count: _Count
    paragraphs: ListOf[EditedParagraph]


class EditRequest(Schema):
    revision: _Count = Field(description="of the text that was edited; any but the current one is refused")
    changes: ListOf[Change] = Field([], description="each applies to the result of the one before it")
    speakers: Annotated[ListOf[Label], Field(max_length=_MAX_SPEAKERS)] | None = Field(
        None, description="all their names, in order"
    )
