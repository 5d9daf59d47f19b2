"""What a caller may ask of one transcription."""

import re
import secrets
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError
from stapes.models.family import Task


@dataclass
class SpeechOptions:
    task: Task = "transcribe"
    language: str | None = None  # detected when None
    prompt: str = ""
    max_tokens: int | None = None  # per window
    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        if self.task not in ("transcribe", "translate"):
            raise InvalidRequestError(
                f"task must be transcribe or translate, not {self.task!r}", param="task"
            )
        if self.max_tokens is not None and not (
            isinstance(self.max_tokens, Integral) and self.max_tokens >= 1
        ):
            raise InvalidRequestError(
                f"max_completion_tokens must be a whole number of at least 1, not {self.max_tokens!r}",
                param="max_completion_tokens",
            )
        if not isinstance(self.prompt, str) or re.search("[\ud800-\udfff]", self.prompt):
            raise InvalidRequestError("prompt must be valid Unicode text", param="prompt")
        if self.max_tokens is not None:
            self.max_tokens = int(self.max_tokens)
        # "EN", "en-US" and "zh_CN" name a language as well.
        code = re.split("[-_]", str(self.language).strip().lower())[0]
        self.language = None if self.language in (None, "") or code == "auto" else code


def make_options(**fields: Any) -> SpeechOptions:
    """Options from flat fields, named as in the HTTP API. None stands for the default."""
    own = {"task": "task", "language": "language", "prompt": "prompt", "max_completion_tokens": "max_tokens"}
    for name in fields:
        if name not in own and name not in Sampling.__dataclass_fields__:
            known = ", ".join([*own, *Sampling.__dataclass_fields__])
            raise InvalidRequestError(f"unknown option {name!r}; the options are {known}", param=name)
    given = {name: value for name, value in fields.items() if value is not None}
    sampling = {"seed": secrets.randbits(63)} | {name: given[name] for name in given if name not in own}
    return SpeechOptions(
        sampling=Sampling(**sampling), **{own[name]: given[name] for name in given if name in own}
    )
