"""Chat messages in OpenAI's form, and the clips and embeddings that they carry."""

import base64
import io
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from stapes.config.validation import Schema, Text, must_be
from stapes.errors import InvalidRequestError, shown
from stapes.generation.media_urls import MediaUrl

# Each call to the decoder holds the interpreter lock, so a large clip is decoded in slices.
_BASE64_SLICE_CHARS = 1 << 20
_PART_TYPES = ("text", "input_audio", "audio_url", "audio_embeds", "prompt_embeds")
_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Media:
    """A clip or a tensor in a prompt."""

    kind: Literal["audio", "audio_embeds", "prompt_embeds"]
    # A file, an `MediaUrl` or the bytes of a saved tensor. From Python, also an array or a tensor itself.
    content: Any


def tensor_media(kind: Literal["audio_embeds", "prompt_embeds"], payload: Any, param: str) -> Media:
    """Wrap a tensor, or decode one that was saved by `torch.save` and sent in base64."""
    if isinstance(payload, str):
        return Media(kind, from_base64(payload, param))
    if not hasattr(payload, "ndim"):
        raise InvalidRequestError(f"{kind} must be one tensor, saved by torch.save and in base64", param)
    return Media(kind, payload)


def from_base64(data: str, param: str, start: int = 0) -> bytes:
    """Decode `data[start:]`, which may hold white space."""
    decoded, remainder = io.BytesIO(), ""
    try:
        for offset in range(start, len(data), _BASE64_SLICE_CHARS):
            text = remainder + "".join(data[offset : offset + _BASE64_SLICE_CHARS].split())
            end = len(text) // 4 * 4
            decoded.write(base64.b64decode(text[:end], validate=True))
            remainder = text[end:]
        if remainder:
            raise ValueError(remainder)
    except ValueError:
        raise InvalidRequestError("the data is not valid base64", param) from None
    return decoded.getvalue()


class _MessageSchema(Schema):
    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        """Allow empty values, since clients send replies back as they came, with `tool_calls: []`."""
        if not (value is None or (isinstance(value, list | str) and not value)):
            raise InvalidRequestError(f"{shown(name)} is not supported in a message", "messages")


class _Part(_MessageSchema):
    uuid: Any = Field(None, description="not needed: a repeated clip is recognised by its content")


class _Payload(Schema):
    model_config = ConfigDict(extra="ignore")

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        """Drop the keys with which clients describe a clip. Its content decides how it is read."""


class InputAudio(_Payload):
    data: str = Field(description="an audio file in base64")
    format: Any = Field(None, description="not needed: the content decides how the file is read")


class AudioUrl(_Payload):
    url: str = Field(description="a data:, http:, https: or file: address")


def _as_url_object(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


# Any value passes here, since Python callers give tensors. `tensor_media` checks it.
_Tensor = Annotated[Any, PlainValidator(lambda value: value, json_schema_input_type=str)]
_TENSOR_FORMAT = "a float tensor of (positions, hidden size), saved by torch.save and in base64"


class TextPart(_Part):
    type: Literal["text"]
    text: Text

    def read(self) -> str:
        return self.text


class InputAudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: InputAudio

    def read(self) -> Media:
        if self.input_audio.data.startswith("data:"):
            raise InvalidRequestError(
                "input_audio takes bare base64; a data address goes in an audio_url part", "messages"
            )
        return Media("audio", io.BytesIO(from_base64(self.input_audio.data, "messages")))


class AudioUrlPart(_Part):
    type: Literal["audio_url"]
    audio_url: Annotated[AudioUrl, BeforeValidator(_as_url_object, json_schema_input_type=AudioUrl | str)]

    def read(self) -> Media:
        url = self.audio_url.url
        if header := _DATA_URL_HEADER.match(url):
            return Media("audio", io.BytesIO(from_base64(url, "messages", header.end())))
        return Media("audio", MediaUrl(url))


class AudioEmbedsPart(_Part):
    type: Literal["audio_embeds"]
    audio_embeds: _Tensor = Field(description=_TENSOR_FORMAT)

    def read(self) -> Media:
        tensor = self.audio_embeds
        if isinstance(tensor, dict) and tensor.keys() == {"audio_embeds"}:  # vLLM takes it wrapped, too.
            tensor = tensor["audio_embeds"]
        return tensor_media("audio_embeds", tensor, "messages")


class PromptEmbedsPart(_Part):
    type: Literal["prompt_embeds"]
    data: _Tensor = Field(description=_TENSOR_FORMAT)

    def read(self) -> Media:
        return tensor_media("prompt_embeds", self.data, "messages")


ContentPart = Annotated[
    TextPart | InputAudioPart | AudioUrlPart | AudioEmbedsPart | PromptEmbedsPart, Field(discriminator="type")
]


def _as_typed_parts(content: object) -> list[dict[str, Any]]:
    """Spell out the short forms of a message's content: no content, plain text, or a single part."""
    content = content or ""
    return [_with_type(part) for part in (content if isinstance(content, list) else [content])]


def _with_type(part: object) -> dict[str, Any]:
    """As in vLLM, a part that names no type has the type of its key."""
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    kind = part.get("type") or next((name for name in _PART_TYPES if name in part), None)
    if kind not in _PART_TYPES:
        raise InvalidRequestError(
            f"a content part must be {', '.join(_PART_TYPES)}, not {shown(kind)}", "messages"
        )
    return {**part, "type": kind}


class Message(_MessageSchema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[ContentPart],
        Field(fail_fast=True),
        BeforeValidator(_as_typed_parts, json_schema_input_type=str | list[ContentPart]),
    ] = Field("", validate_default=True)
    name: Annotated[Text | None, BeforeValidator(lambda name: name or None)] = None


def _at_least_one(messages: object) -> object:
    if not (isinstance(messages, list) and messages):
        raise must_be("a list of one or more messages", messages)
    return messages


Messages = Annotated[list[Message], Field(fail_fast=True), BeforeValidator(_at_least_one)]


class ChatOptions(Schema):
    """How the chat template writes a conversation."""

    none_is_default: ClassVar[bool] = False

    add_generation_prompt: bool = Field(True, description="end with the opening of the assistant's reply")
    continue_final_message: bool = Field(False, description="leave the last message open, to be continued")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="variables for the chat template")

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt=false", "continue_final_message"
            )
        return self
