"""What a transcription gives."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    language: str  # the code of the language spoken, as given or detected
    duration: float  # seconds
    tokens: list[int] = field(repr=False)  # all that the model wrote, stop tokens included
    prompt_tokens: int = field(repr=False)  # how many it was given
    warnings: list[str]  # whatever was skipped, trimmed or doubtful
    finish_reason: Literal["stop", "length"] = field(repr=False)  # "length" if any window was cut off


@dataclass(frozen=True)
class Delta:
    """Text that is final. A transcript's text is its deltas, joined."""

    text: str
    # Running counts.
    prompt_tokens: int
    output_tokens: int
