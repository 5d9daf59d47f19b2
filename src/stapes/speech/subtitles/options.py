"""The shape of subtitles. The defaults follow common practice, and the names are openai-whisper's."""

from typing import Annotated

from pydantic import Field

from stapes.config.validation import Range, Schema
from stapes.errors import InvalidRequestError


class SubtitleOptions(Schema):
    """The options under the names that HTTP, Python and the flags share."""

    max_line_width: Annotated[int, Range(1, 200)] = Field(
        42, description="the columns of a subtitle's line; a wide character takes two"
    )
    max_line_count: Annotated[int, Range(1, 5)] = Field(2, description="the lines of a cue")
    max_words_per_line: Annotated[int, Range(1, 200)] | None = Field(
        None, description="the words of a subtitle's line"
    )
    max_cue_seconds: Annotated[float, Range(0, 3600, exclusive=True)] = Field(
        7.0, description="the longest that a cue stays on screen"
    )
    max_chars_per_second: Annotated[float, Range(1, 1000)] = Field(
        17.0, description="the reading speed, which a cue reaches by staying up through the pause beside it"
    )
    highlight_words: bool = Field(False, description="underline each word of a subtitle as it is spoken")

    def refuse_unless(self, has_subtitles: bool) -> None:
        """Refuse options that would have no effect."""
        for name, field in SubtitleOptions.model_fields.items():
            if not has_subtitles and getattr(self, name) != field.default:
                raise InvalidRequestError(f"{name} applies only to subtitles, in the format srt or vtt", name)
