"""OpenAI's realtime protocol: the `session` object in both of its spellings, and the server's events."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import TypedDict

from stapes.audio.pcm import Encoding
from stapes.config.validation import MAX_PARAM_CHARS, ListOf, Range, Schema, validate
from stapes.errors import InvalidRequestError, shown
from stapes.server.protocol.base import reported_as
from stapes.server.protocol.transcription_replies import DurationUsage
from stapes.speech.terms.lists import Hotwords

LOGPROBS = "item.input_audio_transcription.logprobs"

# OpenAI's formats, under their current and their beta names, with the sample rate that each implies.
_FORMATS: dict[str, tuple[Encoding, int]] = {
    **dict.fromkeys(["audio/pcm", "pcm16"], ("pcm16", 24000)),
    **dict.fromkeys(["audio/pcmu", "g711_ulaw"], ("mulaw", 8000)),
    **dict.fromkeys(["audio/pcma", "g711_alaw"], ("alaw", 8000)),
}
_FORMAT_NAMES = {"pcm16": "audio/pcm", "mulaw": "audio/pcmu", "alaw": "audio/pcma"}
# OpenAI gives these two settings only as words. A longer delay costs fewer passes of the model, and a longer
# silence splits fewer sentences. The middle values are near our own defaults.
_CHUNK_MS_BY_DELAY = {"minimal": 250, "low": 400, "medium": 500, "high": 1000, "xhigh": 2000}
_SILENCE_MS_BY_EAGERNESS = {"high": 400, "auto": 800, "medium": 800, "low": 1600}
# OpenAI's defaults.
_DEFAULT_TURN_DETECTION = {
    "type": "server_vad",
    "threshold": 0.5,
    "prefix_padding_ms": 300,
    "silence_duration_ms": 500,
}
# The options of a live session that the keys of `turn_detection` set.
_VAD_OPTIONS = {
    "threshold": "vad_threshold",
    "prefix_padding_ms": "vad_padding_ms",
    "silence_duration_ms": "vad_silence_ms",
}
# The beta protocol has these keys of `audio.input` at the top of the session.
_BETA_NAMES = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "turn_detection": "turn_detection",
    "input_audio_noise_reduction": "noise_reduction",
}
# Options of which a session can have only one at a time.
_EXCLUSIVE_OPTIONS = (("language", "languages"), ("delay", "chunk_ms"))
# OpenAI's models that detect no turns, so that their clients commit each one.
_MODELS_WITHOUT_TURN_DETECTION = re.compile(r"(gpt-realtime-whisper|gpt-live-transcribe)(-\d{4}-\d\d-\d\d)?")

_Delay = Literal["minimal", "low", "medium", "high", "xhigh"]
_Eagerness = Literal["high", "auto", "medium", "low"]
_FormatName = Literal["audio/pcm", "pcm16", "audio/pcmu", "g711_ulaw", "audio/pcma", "g711_alaw"]
_Include = Literal["item.input_audio_transcription.logprobs", "tail", "words", "segments", "srt", "vtt"]
_EMPTY_AS_LIST = BeforeValidator(lambda value: value or [])
_Modalities = Annotated[ListOf[Literal["text", "audio"]], _EMPTY_AS_LIST]


class _SessionObject(Schema):
    """A part of a session.update. A null can mean "off" here, so it is dropped only under an unknown key."""

    none_is_default: ClassVar[bool] = False

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        if value is not None:
            raise _unsupported(name)


def _unsupported(name: str) -> InvalidRequestError:
    message = f"{shown(name)} is not supported in a transcription session"
    return InvalidRequestError(message, name[:MAX_PARAM_CHARS])


class AudioFormat(_SessionObject):
    type: Annotated[_FormatName, reported_as("format.type")] = "audio/pcm"
    # In hertz, from a telephone's to a studio's. Unless it is given, it follows from the type.
    rate: Annotated[int, Range(8000, 192_000), reported_as("format.rate")] = 0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data


class TurnDetection(_SessionObject):
    type: Annotated[Literal["server_vad", "semantic_vad"], reported_as("turn_detection.type")] = "server_vad"
    # Each timeout is an event, so one under a second would flood the client. The longest is an hour.
    idle_timeout_ms: Annotated[
        Annotated[int, Range(1000, 3_600_000)] | None, reported_as("idle_timeout_ms")
    ] = None
    eagerness: Any = None  # What it may be depends on `type`.
    # `LiveFields` validates these three, as the options that they set.
    threshold: Any = None
    prefix_padding_ms: Any = None
    silence_duration_ms: Any = None
    # These two only earn a warning.
    create_response: Any = None
    interrupt_response: Any = None

    @model_validator(mode="after")
    def _check_eagerness(self) -> Self:
        if self.type == "semantic_vad":
            validate(_Eagerness, "eagerness", self.eagerness or "auto")
        elif self.eagerness is not None:
            raise _unsupported("eagerness")
        return self

    def applied_to(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Returns the session's `turn_detection` after this update."""
        detection = dict(earlier or _DEFAULT_TURN_DETECTION)
        if self.type == "semantic_vad":
            detection["silence_duration_ms"] = _SILENCE_MS_BY_EAGERNESS[self.eagerness or "auto"]
        if "idle_timeout_ms" in self.model_fields_set:
            detection["idle_timeout_ms"] = self.idle_timeout_ms
        return detection | {
            name: value for name in _VAD_OPTIONS if (value := getattr(self, name)) is not None
        }


class AudioInput(_SessionObject):
    format: Annotated[AudioFormat, reported_as("format")] = Field(default_factory=AudioFormat)
    # `LiveFields` validates these, once they are merged with those of earlier updates.
    transcription: Annotated[
        dict[str, Any], BeforeValidator(lambda value: value or {}), reported_as("transcription")
    ] = Field(default_factory=dict)
    turn_detection: Annotated[TurnDetection | None, reported_as("turn_detection")] = None
    noise_reduction: Any = None  # It only earns a warning.


class SessionAudio(_SessionObject):
    input: Annotated[AudioInput, reported_as("session.audio.input")] = Field(default_factory=AudioInput)


class SessionUpdate(_SessionObject):
    """The `session` of a session.update. What it leaves out stays as it was."""

    type: Annotated[Literal["transcription"], reported_as("session.type")] = "transcription"
    include: Annotated[ListOf[_Include], _EMPTY_AS_LIST, reported_as("session.include")] = Field([])
    audio: Annotated[SessionAudio, reported_as("session.audio")] = Field(default_factory=SessionAudio)
    modalities: Annotated[_Modalities, reported_as("modalities")] = Field([])
    output_modalities: Annotated[_Modalities, reported_as("output_modalities")] = Field([])

    @classmethod
    def parse(cls, data: object) -> Self:
        """Also takes the beta spelling, whose keys win over those in `audio.input`."""
        session = dict(validate(dict[str, Any], "session", data))
        if beta := {name: session.pop(old) for old, name in _BETA_NAMES.items() if old in session}:
            audio = validate(dict[str, Any], "session.audio", session.get("audio", {}))
            audio_input = validate(dict[str, Any], "session.audio.input", audio.get("input", {}))
            session["audio"] = audio | {"input": audio_input | beta}
        return super().parse(session)

    def warnings(self) -> list[str]:
        """Returns a sentence for each setting that is accepted but has no effect."""
        warnings = []
        if detection := self.audio.input.turn_detection:
            if detection.type == "semantic_vad":
                warnings.append("semantic_vad is served as server_vad: turns end at pauses")
            for name in ("create_response", "interrupt_response"):
                if getattr(detection, name):
                    warnings.append(f"{name} has no effect: a transcription session makes no responses")
        if self.audio.input.noise_reduction:
            warnings.append("noise_reduction is not applied: the model hears the audio as it is")
        for name in ("modalities", "output_modalities"):
            if "audio" in getattr(self, name):
                warnings.append(f"audio in {name} has no effect: a transcription session gives only text")
        return warnings


def merge_options(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Updates a session's options. A later one also removes an earlier one that it excludes."""
    removed = {name for names in _EXCLUSIVE_OPTIONS if any(map(later.get, names)) for name in names}
    return {name: value for name, value in earlier.items() if name not in removed} | later


class SessionInfo(TypedDict):
    """The `session` that the server reports."""

    id: str
    object: Literal["realtime.transcription_session"]
    type: Literal["transcription"]
    audio: dict[str, Any]
    include: list[str]


@dataclass(frozen=True)
class SessionConfig:
    """What a session's updates add up to."""

    encoding: Encoding = "pcm16"
    rate: int = 24000
    transcription: dict[str, Any] = field(default_factory=dict)
    # None if only the client's commits end a turn.
    turn_detection: dict[str, Any] | None = field(default_factory=_DEFAULT_TURN_DETECTION.copy)
    include: tuple[str, ...] = ()

    @property
    def idle_timeout_ms(self) -> int | None:
        return self.turn_detection.get("idle_timeout_ms") if self.turn_detection else None

    def updated(self, update: SessionUpdate) -> Self:
        """Returns the configuration with what the update sets."""
        config, audio = self, update.audio.input
        if "include" in update.model_fields_set:
            config = replace(config, include=tuple(update.include))
        if "format" in audio.model_fields_set:
            encoding, default_rate = _FORMATS[audio.format.type]
            config = replace(config, encoding=encoding, rate=audio.format.rate or default_rate)
        if "transcription" in audio.model_fields_set:
            config = config.with_transcription(audio.transcription)
        if audio.turn_detection:
            config = replace(config, turn_detection=audio.turn_detection.applied_to(config.turn_detection))
        elif "turn_detection" in audio.model_fields_set:
            config = replace(config, turn_detection=None)
        return config

    def with_transcription(self, fields: dict[str, Any]) -> Self:
        """Returns the configuration with these transcription options. A null or an empty text unsets one."""
        merged = merge_options(self.transcription, fields)
        config = replace(
            self, transcription={name: value for name, value in merged.items() if value not in (None, "")}
        )
        # As at OpenAI. These models' clients leave turn_detection out, and would get each turn cut twice.
        model = fields.get("model")
        is_new_model = model != self.transcription.get("model")
        if is_new_model and isinstance(model, str) and _MODELS_WITHOUT_TURN_DETECTION.fullmatch(model):
            return replace(config, turn_detection=None)
        return config

    def live_fields(self) -> dict[str, Any]:
        """Returns the options under the names that `make_live_options` takes."""
        fields = {name: value for name, value in self.transcription.items() if name != "model"}
        if "delay" in fields:
            fields.setdefault("chunk_ms", _CHUNK_MS_BY_DELAY[validate(_Delay, "delay", fields.pop("delay"))])
        if "keywords" in fields:
            hotwords = validate(Hotwords, "hotwords", fields.pop("hotwords", ""))
            fields["hotwords"] = [*hotwords, *validate(Hotwords, "keywords", fields.pop("keywords"))]
        if self.turn_detection:
            for key, option in _VAD_OPTIONS.items():
                if option in fields:
                    raise InvalidRequestError(
                        f"{option} is set by turn_detection, unless that is null", option
                    )
                fields[option] = self.turn_detection[key]
        return fields

    def info(self, session_id: str) -> SessionInfo:
        audio_format: dict[str, object] = {"type": _FORMAT_NAMES[self.encoding]}
        if self.encoding == "pcm16":
            audio_format["rate"] = self.rate
        audio_input = {
            "format": audio_format,
            "transcription": self.transcription,
            "turn_detection": self.turn_detection,
            "noise_reduction": None,
        }
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": audio_input},
            # OpenAI's clients know no other value here.
            "include": [name for name in self.include if name == LOGPROBS],
        }


# The server's events. Each also gets an `event_id` as it is sent.


class SessionCreated(TypedDict):
    type: Literal["session.created"]
    session: SessionInfo
    id: str  # This key and the next are vLLM's.
    created: int


class SessionUpdated(TypedDict):
    type: Literal["session.updated", "transcription_session.updated"]
    session: SessionInfo
    warnings: list[str]


class BufferCleared(TypedDict):
    type: Literal["input_audio_buffer.cleared"]


class BufferCommitted(TypedDict):
    type: Literal["input_audio_buffer.committed"]
    item_id: str
    previous_item_id: str | None


class VoiceActivity(TypedDict):
    type: Literal[
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.timeout_triggered",
    ]
    item_id: str
    audio_start_ms: NotRequired[int]
    audio_end_ms: NotRequired[int]


class _ItemEvent(TypedDict):
    item_id: str
    content_index: Literal[0]


class TranscriptDelta(_ItemEvent):
    type: Literal["conversation.item.input_audio_transcription.delta"]
    delta: str
    logprobs: NotRequired[list[dict[str, Any]]]
    words: NotRequired[list[dict[str, Any]]]


class TranscriptTail(_ItemEvent):
    """The text after the deltas, which may still change. OpenAI has no such event."""

    type: Literal["conversation.item.input_audio_transcription.tail"]
    tail: str


class TranscriptCompleted(_ItemEvent):
    """It is sent with the keys of a file's JSON reply, apart from `text`."""

    type: Literal["conversation.item.input_audio_transcription.completed"]
    transcript: str
    usage: DurationUsage


ServerEvent = (
    SessionCreated
    | SessionUpdated
    | BufferCleared
    | BufferCommitted
    | VoiceActivity
    | TranscriptDelta
    | TranscriptTail
    | TranscriptCompleted
)
