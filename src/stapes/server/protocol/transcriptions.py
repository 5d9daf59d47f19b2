"""The form of a transcription or a translation. Its replies are in transcription_replies.py."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, BinaryIO, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from stapes.config.validation import ListOf, Range, validate
from stapes.errors import InvalidRequestError, shown
from stapes.generation.messages import from_base64
from stapes.models.interfaces import Task
from stapes.server.protocol.base import MODEL_DESCRIPTION, Fixed, Priority
from stapes.server.protocol.form import FormItem, FormRequest
from stapes.speech.formats import has_subtitles
from stapes.speech.options import (
    MAX_BEAMS,
    Milliseconds,
    TranscriptionFields,
    TranscriptionOptions,
)
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.terms.lists import MAX_SPEAKERS, Hotwords, Names
from stapes.utils.languages import language_code

ResponseFormat = Literal["json", "text", "verbose_json", "diarized_json", "srt", "vtt", "tsv"]

_STREAMABLE_FORMATS = ("json", "text", "diarized_json")
# The media type is short. The bound keeps the search from running through megabytes of data.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# Fields that are other servers' names for our options.
_SYNONYMS = {
    "chunking_threshold": "vad_threshold",
    "chunking_prefix_padding_ms": "vad_padding_ms",
    "chunking_silence_duration_ms": "vad_silence_ms",
    "n": "beam_size",
}


@dataclass(frozen=True)
class Reply:
    """The shape of a transcript, as `speech.formats.render` takes it."""

    format: ResponseFormat
    extras: frozenset[str]
    subtitles: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TranscriptionParams:
    """A form that has passed every check, with its synonyms and defaults resolved."""

    file: BinaryIO
    options: TranscriptionOptions
    reply: Reply
    stream: bool
    continuous_usage: bool
    known_speakers: dict[str, bytes]  # a recording of each, by name
    raw: bool = False  # whether the file is bare samples


def with_default_language(fields: dict[str, Any], default: str | None) -> dict[str, Any]:
    """Adds the server's language, unless the request has its own, `auto` or candidates."""
    has_none = fields.get("language") in (None, "") and fields.get("languages") in (None, "", [])
    return fields | {"language": default} if has_none else fields


class AudioRequest(FormRequest, SubtitleOptions, TranscriptionFields):
    """The fields that OpenAI's two routes share with FunASR's."""

    reserved: ClassVar[tuple[str, ...]] = ("task",)
    # OpenAI's clients send one term in each bracketed field. A name or a data URL may hold a comma too.
    unsplit: ClassVar[tuple[str, ...]] = (
        *("hotwords[]", "keywords[]", "replacements[]", "speaker_names[]"),
        *("known_speaker_names", "known_speaker_names[]"),
        *("known_speaker_references", "known_speaker_references[]"),
    )

    task: SkipJsonSchema[Task] = "transcribe"
    model: str | None = Field(None, description=MODEL_DESCRIPTION)
    priority: Priority = 0
    keywords: Hotwords = Field((), description="more hotwords, under OpenAI's name")
    include: ListOf[Literal["logprobs", "srt", "vtt"]] = Field(
        [], description="keys to add to a JSON reply or a stream"
    )
    timestamp_granularities: ListOf[Literal["word", "segment"]] = Field(
        [], description="word adds `words` to a JSON reply, and segment adds `segments`"
    )
    known_speaker_names: ListOf[str] = Field(
        [], description=f"names of people to recognise by voice, up to {MAX_SPEAKERS}"
    )
    known_speaker_references: ListOf[str] = Field(
        [], description="for each name, a data URL with 2 to 10 seconds of that person alone"
    )
    use_beam_search: bool | None = Field(None, description="makes n the number of beams, as in vLLM")
    n: Annotated[int, Range(1, MAX_BEAMS)] | None = Field(
        None, description="the same as beam_size; above 1 it needs use_beam_search"
    )
    to_language: str | None = Field(
        None, description="accepted as en in a translation, or as the language spoken in a transcription"
    )
    stream_include_usage: bool = Field(
        False, description="accepted with stream; the last event always has the usage"
    )
    stream_continuous_usage_stats: bool = Field(False, description="put the usage so far in every delta")
    # `decode` replaces this field with the bracketed ones.
    chunking_strategy: str = Field(
        "auto", description="auto, or a JSON object that holds the four bracketed fields below"
    )
    chunking_type: Annotated[str, Fixed("server_vad")] = Field("server_vad", alias="chunking_strategy[type]")
    chunking_threshold: Annotated[float, Range(0, 1)] | None = Field(
        None, alias="chunking_strategy[threshold]", description="the same as vad_threshold"
    )
    chunking_prefix_padding_ms: Milliseconds | None = Field(
        None, alias="chunking_strategy[prefix_padding_ms]", description="the same as vad_padding_ms"
    )
    chunking_silence_duration_ms: Milliseconds | None = Field(
        None, alias="chunking_strategy[silence_duration_ms]", description="the same as vad_silence_ms"
    )
    include_stop_str_in_output: Annotated[bool, Fixed(False)] = False
    watermarking: Annotated[bool, Fixed(False)] = False
    vllm_xargs: Annotated[str, Fixed("{}")] = "{}"

    @classmethod
    def decode(cls, items: Iterable[FormItem]) -> dict[str, Any]:
        """Also unpacks `chunking_strategy`, which some clients send as JSON in place of bracketed fields."""
        fields = super().decode(items)
        for key, value in _chunking_object(fields.pop("chunking_strategy", "auto")).items():
            cls.check_known(name := f"chunking_strategy[{key}]")
            values = [value, fields[name]] if name in fields else [value]
            fields[name] = cls.decode_scalar(name, [str(each) for each in values])
        return fields

    @model_validator(mode="after")
    def _check_beams(self) -> Self:
        if self.n not in (None, 1) and not self.use_beam_search:
            raise InvalidRequestError("n is the width of a beam search, and needs use_beam_search=true", "n")
        if self.use_beam_search is False and self.beam_size != 1:
            raise InvalidRequestError("beam_size contradicts use_beam_search=false", "beam_size")
        return self

    @abstractmethod
    def to_params(self) -> TranscriptionParams:
        """Checks the rules between fields, and resolves them."""

    def _to_params(
        self, response_format: ResponseFormat, *, stream: bool, extras: Iterable[str] = ()
    ) -> TranscriptionParams:
        for name in ("stream_include_usage", "stream_continuous_usage_stats"):
            if getattr(self, name) and not stream:
                raise InvalidRequestError(f"{name} needs stream=true", name)
        if not stream:
            check_extras(response_format, self.include, self.timestamp_granularities)
        self.refuse_unless(has_subtitles([response_format, *self.include]))
        # Separate channels stand for the speakers. Otherwise diarized_json has to tell them apart.
        diarizes = response_format == "diarized_json" and self.channels != "separate"
        if diarizes and "spk" in self.model_fields_set and not self.spk:
            raise InvalidRequestError("diarized_json needs spk or separate channels", "spk")
        known_speakers = self._known_speakers()
        options = self._resolved_options(diarizes or bool(known_speakers))
        self._check_target_language(options)
        all_extras = frozenset([*self.include, *self.timestamp_granularities, *extras])
        return TranscriptionParams(
            file=self.file,
            options=replace(options, priority=self.priority),
            reply=Reply(response_format, all_extras, self.given(SubtitleOptions)),
            stream=stream,
            continuous_usage=self.stream_continuous_usage_stats,
            known_speakers=known_speakers,
        )

    def _known_speakers(self) -> dict[str, bytes]:
        """Pairs each known speaker's name with the bytes of the reference recording."""
        names, references = self.known_speaker_names, self.known_speaker_references
        if len(names) != len(references):
            message = "known_speaker_names and known_speaker_references must have the same number of items"
            raise InvalidRequestError(message, "known_speaker_names[]")
        spk_is_off = "spk" in self.model_fields_set and not self.spk
        if names and (spk_is_off or self.channels == "separate" or self.speaker_names):
            message = "known_speaker_names cannot go with spk=false, channels=separate or speaker_names"
            raise InvalidRequestError(message, "known_speaker_names[]")
        names = list(validate(Names, "known_speaker_names[]", names)) if all(names) else names
        if not all(names) or len(set(names)) < len(names) or len(names) > MAX_SPEAKERS:
            message = f"known_speaker_names takes up to {MAX_SPEAKERS} names, each different and none empty"
            raise InvalidRequestError(message, "known_speaker_names[]")
        return dict(zip(names, map(_decode_reference, references), strict=True))

    def _resolved_options(self, diarizes: bool) -> TranscriptionOptions:
        """Builds the options, with each synonym's value under our own name."""
        resolved: dict[str, Any] = {"hotwords": validate(Hotwords, "hotwords", self.hotwords + self.keywords)}
        if diarizes:
            resolved["spk"] = True
        sent_as: dict[str | None, str] = {}
        for synonym, option in _SYNONYMS.items():
            value, has_own = getattr(self, synonym), option in self.model_fields_set
            # Clients send n=1 out of habit, so it does not contradict beam_size.
            if value is None or (synonym == "n" and value == 1 and has_own):
                continue
            sent_as[option] = name = AudioRequest.model_fields[synonym].alias or synonym
            if has_own and value != getattr(self, option):
                raise InvalidRequestError(f"{name} and {option} mean the same, but differ", name)
            resolved[option] = value
        try:
            return self.model_copy(update=resolved).to_options()
        except InvalidRequestError as error:
            if error.param not in sent_as:
                raise
            name = sent_as[error.param]
            raise InvalidRequestError(str(error).replace(str(error.param), name), name) from None

    def _check_target_language(self, options: TranscriptionOptions) -> None:
        output_languages = ("en",) if self.task == "translate" else options.languages
        if self.to_language and (language_code(self.to_language),) != output_languages:
            message = "translation is only into English, and only on /v1/audio/translations"
            raise InvalidRequestError(message, "to_language")


class TranscriptionRequest(AudioRequest):
    """The form of a transcription or a translation.

    An empty field counts as not set. For a list, repeat its field, with or without `[]` after the name, or
    put commas between the items. Every field but `file` may stand in the query string instead.
    """

    response_format: ResponseFormat = Field("json", description="the shape of the reply")
    stream: bool = Field(
        False, description="send the text as it is decoded; only with json, text or diarized_json"
    )

    def to_params(self) -> TranscriptionParams:
        if self.stream and self.response_format not in _STREAMABLE_FORMATS:
            raise InvalidRequestError(
                f"response_format {self.response_format!r} is not supported in a stream; "
                f"use {', '.join(_STREAMABLE_FORMATS)}",
                "response_format",
            )
        return self._to_params(self.response_format, stream=self.stream)


def check_extras(
    response_format: ResponseFormat, include: Sequence[str], granularities: Sequence[str]
) -> None:
    """Refuses `include` and `timestamp_granularities` where the reply has no place for them."""
    if response_format.endswith("json"):
        return
    if include:
        name = "include"
    # Subtitles are made of timed words, so they honour either granularity.
    elif granularities and response_format == "text":
        name = "timestamp_granularities"
    else:
        return
    message = f"{name} has no place in response_format={response_format}; use verbose_json"
    raise InvalidRequestError(message, name)


def _chunking_object(text: str) -> dict[str, Any]:
    if text.strip('"') == "auto":
        return {}
    with suppress(ValueError, RecursionError):
        if isinstance(strategy := json.loads(text), dict):
            return strategy
    message = f"chunking_strategy must be auto or an object, not {shown(text)}"
    raise InvalidRequestError(message, "chunking_strategy")


def _decode_reference(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        message = "known_speaker_references takes data URLs, such as data:audio/wav;base64,UklGR..."
        raise InvalidRequestError(message, "known_speaker_references[]")
    return from_base64(url, "known_speaker_references[]", header.end())
