"""The fields of a transcription request, and its reply: whole, or as a stream of events."""

import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import msgspec
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import FormData, UploadFile

from stapes.config.validation import validate
from stapes.errors import InvalidRequestError
from stapes.generation.messages import from_base64
from stapes.models.interfaces import Task
from stapes.server.request_context import request_id
from stapes.speech.formats import FORMATS, logprob_entries, render, summary, turns, warnings_for
from stapes.speech.options import MAX_SPEAKERS, Terms, TranscriptionOptions, make_options
from stapes.speech.transcript import Delta, Transcript
from stapes.utils.languages import language_code

FUNASR_FORMAT = "funasr"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


def _chunking(text: str) -> dict[str, Any]:
    """`auto`, or the object that some clients send as JSON in place of bracketed keys."""
    strategy = {} if text.strip('"') == "auto" else json.loads(text)
    if not isinstance(strategy, dict):
        raise ValueError(text)
    return strategy


_KINDS: dict[Callable[[str], Any], str] = {
    float: "a number",
    int: "a whole number",
    _boolean: "true or false",
    _chunking: "auto or an object",
}

_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["model", "language", "prompt", "response_format", "to_language"], str),
    **dict.fromkeys(["channels", "vllm_xargs", "chunking_strategy[type]"], str),
    **dict.fromkeys(["temperature", "top_p", "min_p", "length_penalty"], float),
    **dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], float),
    **dict.fromkeys(["vad_threshold", "chunking_strategy[threshold]"], float),
    **dict.fromkeys(["top_k", "seed", "max_completion_tokens", "n", "beam_size", "num_speakers"], int),
    "audio_track": int,
    **dict.fromkeys(["vad_padding_ms", "chunking_strategy[prefix_padding_ms]"], int),
    **dict.fromkeys(["vad_silence_ms", "chunking_strategy[silence_duration_ms]"], int),
    **dict.fromkeys(["stream", "stream_include_usage", "stream_continuous_usage_stats"], _boolean),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "watermarking"], _boolean),
    **dict.fromkeys(["vad_filter", "condition_on_previous_text", "fallback", "spk", "itn"], _boolean),
    "chunking_strategy": _chunking,
}
# Each may be repeated, with or without [] after its name, and may have commas between its items.
_LISTS = ("languages", "hotwords", "keywords", "include", "timestamp_granularities")
# OpenAI's clients send one term in each, so a comma there belongs to the term.
_SINGLE_TERMS = ("hotwords[]", "keywords[]")
_KNOWN_SPEAKERS = ("known_speaker_names", "known_speaker_references")  # lists whose items may hold commas

# Fields that clients send out of habit, and the one value of each that asks for nothing.
_ONLY_VALUES = {
    "include_stop_str_in_output": False,
    "watermarking": False,
    "vllm_xargs": "{}",
    "chunking_strategy[type]": "server_vad",
}
# Other servers' names for our options.
SERVER_VAD_NAMES = {
    "threshold": "vad_threshold",
    "prefix_padding_ms": "vad_padding_ms",
    "silence_duration_ms": "vad_silence_ms",
}
_SYNONYMS = {
    **{f"chunking_strategy[{theirs}]": ours for theirs, ours in SERVER_VAD_NAMES.items()},
    "n": "beam_size",
}


@dataclass(frozen=True)
class SpeechForm:
    file: BinaryIO
    model: str | None
    options: TranscriptionOptions
    response_format: str
    extras: frozenset[str]  # as `speech.formats.render` takes them
    stream: bool
    continuous_usage: bool
    known_speakers: dict[str, bytes]  # a recording of each, by name


def read_form(form: FormData, task: Task, default_language: str | None = None) -> SpeechForm:
    uploads = form.getlist("file")
    if len(uploads) != 1 or not isinstance(uploads[0], UploadFile):
        raise InvalidRequestError("send exactly one audio file, as the multipart upload `file`", param="file")
    fields = _parse_fields(form)
    for name, only in _ONLY_VALUES.items():
        if fields.pop(name, only) != only:
            raise InvalidRequestError(f"{name} is supported only as {str(only).lower()}", param=name)

    stream = fields.pop("stream", False)
    for name in ("stream_include_usage", "stream_continuous_usage_stats"):
        if fields.get(name) and not stream:
            raise InvalidRequestError(f"{name} needs stream=true", param=name)
    fields.pop("stream_include_usage", None)  # A stream's last frame always has the usage.
    continuous_usage = fields.pop("stream_continuous_usage_stats", False)
    response_format = _take_format(fields, stream)
    extras = _take_extras(fields, response_format, stream)
    model, target = fields.pop("model", None), fields.pop("to_language", None)
    is_one_mix = fields.get("channels") != "separate"
    if response_format == "diarized_json" and is_one_mix and not fields.setdefault("spk", True):
        raise InvalidRequestError("diarized_json needs spk or separate channels", param="spk")
    known_speakers = _take_known_speakers(fields, response_format == "diarized_json" and is_one_mix)

    options = _options(with_default_language(fields, default_language), task)
    if target and (language_code(target),) != (("en",) if task == "translate" else options.languages):
        raise InvalidRequestError(
            "translation is only into English, and only on /v1/audio/translations", param="to_language"
        )
    return SpeechForm(
        uploads[0].file, model, options, response_format, extras, stream, continuous_usage, known_speakers
    )


def read_funasr_form(form: FormData, default_language: str | None = None) -> SpeechForm:
    """For /asr, whose reply has one shape, with word times unless `timestamp` is false."""
    for name in ("response_format", "stream"):
        if form.get(name):
            raise InvalidRequestError(f"/asr has no field {name!r}; use /v1/audio/transcriptions", param=name)
    chosen = read_form(
        FormData([item for item in form.multi_items() if item[0] != "timestamp"]),
        "transcribe",
        default_language,
    )
    timed = _parse(
        "timestamp",
        [str(value).strip() for value in form.getlist("timestamp") if value] or ["true"],
        _boolean,
    )
    extras = {"segment", "word"} if timed else {"segment"}
    return replace(chosen, response_format=FUNASR_FORMAT, extras=chosen.extras | extras)


def with_default_language(fields: dict[str, Any], default: str | None) -> dict[str, Any]:
    """A request's own language wins, and so do `auto` and candidates."""
    names_none = fields.get("language") in (None, "") and fields.get("languages") in (None, "", [])
    return fields | {"language": default} if names_none else fields


def _parse_fields(form: FormData) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in form:
        # An empty field is how forms say "not set".
        if name == "file" or not (values := [value for value in form.getlist(name) if value]):
            continue
        texts = [value.strip() for value in values if isinstance(value, str)]
        is_list = name.removesuffix("[]") in (*_LISTS, *_KNOWN_SPEAKERS)
        if not is_list and name not in _PARSERS:
            raise InvalidRequestError(f"the field {name[:40]!r} is not supported", param=name[:40])
        if len(texts) < len(values):
            raise InvalidRequestError(f"{name} must be text, not a file", param=name)
        if is_list:
            items = fields.setdefault(name.removesuffix("[]"), [])
            for text in texts:
                items.extend(_items(name, text))
        else:
            fields[name] = _parse(name, texts)
    for key, value in fields.pop("chunking_strategy", {}).items():
        if (name := f"chunking_strategy[{key}]") not in _PARSERS:
            raise InvalidRequestError(f"the field {name[:40]!r} is not supported", param=name[:40])
        fields[name] = _parse(name, [str(value), *([str(fields[name])] if name in fields else [])])
    return fields


def _items(name: str, text: str) -> Sequence[str]:
    with suppress(ValueError):  # Some clients write a list as JSON.
        return msgspec.json.decode(text, type=list[str])
    if name in _SINGLE_TERMS or name.removesuffix("[]") in _KNOWN_SPEAKERS:
        return [text]
    return validate(Terms, name, text)


def _parse(name: str, texts: list[str], parser: Callable[[str], Any] | None = None) -> Any:
    if len(set(texts)) > 1:
        raise InvalidRequestError(f"{name} must be given once", param=name)
    parser = parser or _PARSERS[name]
    try:
        return parser(texts[0])
    except (ValueError, KeyError, RecursionError):
        raise InvalidRequestError(
            f"{name} must be {_KINDS[parser]}, not {texts[0][:40]!r}", param=name
        ) from None


def _take_format(fields: dict[str, Any], stream: bool) -> str:
    name: str = fields.pop("response_format", "json")
    allowed = ("json", "text", "diarized_json") if stream else FORMATS
    if name not in allowed:
        where = " in a stream" if stream else ""
        raise InvalidRequestError(
            f"response_format {name[:40]!r} is not supported{where}; use {', '.join(allowed)}",
            param="response_format",
        )
    return name


def _take_extras(fields: dict[str, Any], response_format: str, stream: bool) -> frozenset[str]:
    # Subtitles are made of timed words, so they honour either granularity.
    extras: set[str] = set()
    holds_json = stream or response_format.endswith("json")
    for name, allowed, honoured in (
        ("include", ("logprobs", "srt", "vtt"), holds_json),
        ("timestamp_granularities", ("word", "segment"), holds_json or response_format != "text"),
    ):
        for value in fields.pop(name, []):
            if value not in allowed:
                raise InvalidRequestError(f"{name} takes {' or '.join(allowed)}, not {value[:40]!r}", name)
            if not honoured:
                message = f"{name} has no place in response_format={response_format}; use verbose_json"
                raise InvalidRequestError(message, param=name)
            extras.add(value)
    return frozenset(extras)


def _take_known_speakers(fields: dict[str, Any], is_diarized: bool) -> dict[str, bytes]:
    names, references = (fields.pop(name, []) for name in _KNOWN_SPEAKERS)
    if len(names) != len(references):
        message = "known_speaker_names and known_speaker_references must have the same number of items"
        raise InvalidRequestError(message, "known_speaker_names[]")
    if names and not is_diarized:
        message = "known_speaker_names needs response_format=diarized_json, without channels=separate"
        raise InvalidRequestError(message, "known_speaker_names[]")
    if not all(names) or len(set(names)) < len(names) or len(names) > MAX_SPEAKERS:
        message = f"known_speaker_names takes up to {MAX_SPEAKERS} names, each different and none empty"
        raise InvalidRequestError(message, "known_speaker_names[]")
    recordings = {}
    for name, reference in zip(names, references, strict=True):
        if not (header := _DATA_URL.match(reference)):
            message = "known_speaker_references takes data URLs, such as data:audio/wav;base64,UklGR..."
            raise InvalidRequestError(message, "known_speaker_references[]")
        recordings[name] = from_base64(reference, "known_speaker_references[]", header.end())
    return recordings


def _options(fields: dict[str, Any], task: Task) -> TranscriptionOptions:
    searches = fields.pop("use_beam_search", None)
    if fields.get("n") == 1 and "beam_size" in fields:
        del fields["n"]
    if fields.get("n", 1) != 1 and not searches:
        raise InvalidRequestError("n is the width of a beam search, and needs use_beam_search=true", "n")
    if searches is False and fields.get("beam_size", 1) != 1:
        raise InvalidRequestError("beam_size contradicts use_beam_search=false", param="beam_size")
    if keywords := fields.pop("keywords", None):
        fields["hotwords"] = [*fields.get("hotwords", ()), *keywords]

    sent_as = {ours: theirs for theirs, ours in _SYNONYMS.items() if theirs in fields}
    for ours, theirs in sent_as.items():
        if fields.setdefault(ours, fields[theirs]) != fields.pop(theirs):
            raise InvalidRequestError(f"{theirs} and {ours} mean the same, but differ", param=theirs)
    try:
        return make_options(task=task, **fields)
    except InvalidRequestError as error:
        if error.param not in sent_as:
            raise
        theirs = sent_as[error.param]
        raise InvalidRequestError(str(error).replace(error.param, theirs), param=theirs) from None


# Proxies refuse long headers.
_WARNINGS_HEADER_BYTES = 2000
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def whole_reply(transcript: Transcript, form: SpeechForm, seconds_taken: float) -> Response:
    if form.response_format == FUNASR_FORMAT:
        speed = {"processing_time": seconds_taken, "rtf": seconds_taken / transcript.duration}
        return JSONResponse({**summary(transcript, form.extras), "duration": transcript.duration, **speed})
    body = render(transcript, form.response_format, form.extras)
    if form.response_format not in _TEXT_TYPES:
        return Response(body, media_type="application/json")
    warnings = warnings_for(transcript, form.response_format)
    headers = {"X-Stapes-Warnings": _header_json(warnings)} if warnings else None
    return Response(body, headers=headers, media_type=_TEXT_TYPES[form.response_format])


def _header_json(warnings: list[str]) -> str:
    shown = len(warnings)
    while len(json.dumps(warnings[:shown])) > _WARNINGS_HEADER_BYTES:
        shown //= 2
    rest = (
        [f"{len(warnings) - shown} more; response_format=json lists them all"]
        if shown < len(warnings)
        else []
    )
    return json.dumps(warnings[:shown] + rest)


async def event_frames(
    events: AsyncIterator[Delta | Transcript], form: SpeechForm, model: str
) -> AsyncGenerator[dict[str, Any]]:
    noun = "translation" if form.options.task == "translate" else "transcription"
    head = {
        "id": f"{form.options.task}-{request_id.get()}",
        "object": f"{noun}.chunk",
        "created": int(time.time()),
        "model": model,
    }

    def delta_frame(delta: Delta, **ending: Any) -> dict[str, Any]:
        body: dict[str, Any] = {"type": "transcript.text.delta", "delta": delta.text}
        if "logprobs" in form.extras:
            body["logprobs"] = logprob_entries(delta.logprobs)
        choice = {"index": 0, "delta": {"content": delta.text}, **ending}
        usage = {"usage": _usage(delta)} if form.continuous_usage else {}
        return {**head, **body, "choices": [choice], **usage}

    async for event in events:
        if isinstance(event, Delta):
            yield delta_frame(event)
            continue
        for turn in turns(event) if form.response_format == "diarized_json" else ():
            yield {**head, **turn, "choices": []}
        end = Delta("", [], event.prompt_tokens, len(event.tokens))
        yield delta_frame(end, finish_reason=event.finish_reason, stop_reason=None)
        yield {
            **head,
            "type": "transcript.text.done",
            **summary(event, form.extras),
            "choices": [],
            "usage": _usage(end),
        }


def _usage(counts: Delta) -> dict[str, Any]:
    return {
        "type": "tokens",
        "input_tokens": counts.prompt_tokens,
        "prompt_tokens": counts.prompt_tokens,
        "output_tokens": counts.output_tokens,
        "completion_tokens": counts.output_tokens,
        "total_tokens": counts.prompt_tokens + counts.output_tokens,
    }
