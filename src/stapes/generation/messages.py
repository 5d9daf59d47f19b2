"""A conversation in OpenAI's form, as text with its clips and embeddings in between."""

import base64
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from stapes import checks
from stapes.errors import InvalidRequestError
from stapes.models.chat import ChatFormat, Turn
from stapes.models.family import TextPrompts

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PARTS = ("text", "input_audio", "audio_url", "audio_embeds", "prompt_embeds")


@dataclass(frozen=True)
class Media:
    kind: Literal["audio", "audio_embeds", "prompt_embeds"]
    content: Any  # the bytes of a file, or from Python whatever else stands for audio or a tensor


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("add_generation_prompt", "continue_final_message"):
            checks.boolean(name, getattr(self, name))
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise checks.refusal("chat_template_kwargs", "a mapping", self.chat_template_kwargs)
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt=false", "continue_final_message"
            )


def write_conversation(
    messages: Any, model: TextPrompts, options: ChatOptions
) -> tuple[list[str], list[Media]]:
    """The text before each medium and after the last, and the media."""
    if (form := model.chat) is None:
        raise InvalidRequestError("this model cannot chat; use it for transcription", param="model")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise _refusal("messages must be a list of one or more messages")
    # Marks that no caller can type.
    place, end = (f"<{secrets.token_hex(16)}>" for _ in range(2))
    media: list[Media] = []
    turns = [_turn(message, form, place, media) for message in messages]
    turns[-1]["content"] += end * options.continue_final_message
    written = form.render(
        turns, open_reply=options.add_generation_prompt, variables=options.chat_template_kwargs or {}
    )
    texts = checks.text("messages", written).partition(end)[0].split(place)
    if len(texts) != len(media) + 1:
        raise _refusal("the chat template left out or repeated a message that holds embeddings")
    return texts, media


def _turn(message: dict[str, Any], form: ChatFormat, place: str, media: list[Media]) -> Turn:
    _check_keys(message, "role", "content")
    role, content = message.get("role"), message.get("content") or ""
    if not isinstance(role, str) or role not in _ROLES:
        raise _refusal(f"a message's role must be {', '.join(_ROLES)}, not {repr(role)[:40]}")
    parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    has_text = any(isinstance(part, str) and part for part in parts)
    written = ""
    for index, part in enumerate(parts):
        if isinstance(part, str):
            written += "\n" * (index > 0 and isinstance(parts[index - 1], str)) + part
            continue
        media.append(part)
        clips = sum(medium.kind != "prompt_embeds" for medium in media)
        written += place if part.kind == "prompt_embeds" else form.clip_text(clips, place, alone=not has_text)
    return {"role": _ROLES[role], "content": written}


def _part(part: Any) -> str | Media:
    if not isinstance(part, dict):
        return checks.text("messages", part)
    kind = part.get("type") or next((name for name in _PARTS if name in part), None)
    if kind not in _PARTS:
        raise _refusal(f"a content part must be {', '.join(_PARTS)}, not {repr(kind)[:40]}")
    key = "data" if kind == "prompt_embeds" else kind
    _check_keys(part, "type", key, "uuid")  # Clips are recognised by their content, so a uuid adds nothing.
    payload: Any = part.get(key)
    match kind, payload:
        case "text", _:
            return checks.text("messages", payload)
        case "input_audio", {"data": str(data)}:  # Its `format` is not needed: the content tells.
            return Media("audio", from_base64(data, "messages"))
        case "audio_url", {"url": str(url)} | str(url):
            return Media("audio", _from_url(url))
        case "audio_embeds", {"audio_embeds": tensor} if len(payload) == 1:
            return tensor_media("audio_embeds", tensor, "messages")
        case "audio_embeds" | "prompt_embeds", _:
            return tensor_media(kind, payload, "messages")
    raise _refusal(f"an {kind} part must hold an object with {'data' if kind == 'input_audio' else 'url'}")


def tensor_media(kind: Literal["audio_embeds", "prompt_embeds"], payload: Any, param: str) -> Media:
    if not (isinstance(payload, str) or hasattr(payload, "ndim")):
        raise InvalidRequestError(f"{kind} must be one tensor, saved by torch.save and in base64", param)
    return Media(kind, from_base64(payload, param) if isinstance(payload, str) else payload)


def from_base64(data: str, param: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise InvalidRequestError("the data is not valid base64", param=param) from None


def _from_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise _refusal("audio_url takes only data:audio/...;base64 addresses; nothing is fetched")
    return from_base64(data, "messages")


def _check_keys(entry: dict[str, Any], *known: str) -> None:
    # Clients send replies back as they came, with empty tool calls and the like.
    for key, value in entry.items():
        if key not in known and value not in (None, [], ""):
            raise _refusal(f"{repr(key)[:40]} is not supported in a message")


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="messages")
