"""The fields of a transcription request. Each is honoured or refused by name; none is ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile

from stapes.errors import InvalidRequestError
from stapes.models.family import Task
from stapes.speech.options import SpeechOptions, make_options

_RESPONSE_FORMATS = ("json", "text")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


_KINDS: dict[Callable[[str], Any], str] = {
    float: "a number",
    int: "a whole number",
    _boolean: "true or false",
}

_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(
        ["model", "language", "prompt", "response_format", "to_language", "chunking_strategy"], str
    ),
    **dict.fromkeys(["temperature", "top_p", "min_p", "length_penalty"], float),
    **dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], float),
    **dict.fromkeys(["top_k", "seed", "max_completion_tokens", "n"], int),
    **dict.fromkeys(["stream", "stream_include_usage", "stream_continuous_usage_stats"], _boolean),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], _boolean),
}

# Fields that clients send out of habit, and the one value of each that asks for nothing.
_ONLY_VALUES = {
    "n": 1,
    "length_penalty": 1,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
    "chunking_strategy": "auto",
}


@dataclass(frozen=True)
class SpeechForm:
    file: BinaryIO
    model: str | None
    options: SpeechOptions
    response_format: str
    stream: bool
    continuous_usage: bool


def read_form(form: FormData, task: Task) -> SpeechForm:
    uploads = form.getlist("file")
    if len(uploads) != 1 or not isinstance(uploads[0], UploadFile):
        raise InvalidRequestError("send exactly one audio file, as the multipart upload `file`", param="file")
    # An empty field is how forms say "not set".
    fields = {
        name: _parse(name, form.getlist(name)) for name in form if name != "file" and any(form.getlist(name))
    }

    for name, only in _ONLY_VALUES.items():
        if fields.pop(name, only) != only:
            raise InvalidRequestError(f"{name} is supported only as {str(only).lower()}", param=name)
    target = fields.pop("to_language", None)
    if target is not None and target != ("en" if task == "translate" else fields.get("language")):
        raise InvalidRequestError(
            "Whisper translates only into English, and only on /v1/audio/translations", param="to_language"
        )
    response_format = fields.pop("response_format", "json")
    if response_format not in _RESPONSE_FORMATS:
        raise InvalidRequestError(
            f"response_format {response_format!r} is not supported; use {' or '.join(_RESPONSE_FORMATS)}",
            param="response_format",
        )
    stream = fields.pop("stream", False)
    for name in ("stream_include_usage", "stream_continuous_usage_stats"):
        if fields.get(name) and not stream:
            raise InvalidRequestError(f"{name} needs stream=true", param=name)
    fields.pop("stream_include_usage", None)  # A stream's last frame always has the usage.
    continuous_usage = fields.pop("stream_continuous_usage_stats", False)
    model = fields.pop("model", None)
    return SpeechForm(
        uploads[0].file, model, make_options(task=task, **fields), response_format, stream, continuous_usage
    )


def _parse(name: str, values: list[UploadFile | str]) -> Any:
    if name not in _PARSERS:
        raise InvalidRequestError(f"the field {name!r} is not supported", param=name)
    text = values[0]
    if not isinstance(text, str) or any(value != text for value in values):
        raise InvalidRequestError(f"{name} must be given once, as text", param=name)
    try:
        return _PARSERS[name](text.strip())
    except (ValueError, KeyError):
        raise InvalidRequestError(
            f"{name} must be {_KINDS[_PARSERS[name]]}, not {text[:40]!r}", param=name
        ) from None
