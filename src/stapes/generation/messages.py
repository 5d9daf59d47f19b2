"""A conversation in OpenAI's form, as text with its clips and embeddings in between."""

import base64
import io
import re
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from stapes.errors import InvalidRequestError
from stapes.generation.addresses import Address
from stapes.models.chat import Turn
from stapes.models.interfaces import TextPrompts
from stapes.utils import checks

_BASE64_SLICE = 1 << 20
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PARTS = ("text", "input_audio", "audio_url", "audio_embeds", "prompt_embeds")


@dataclass(frozen=True)
class Media:
    kind: Literal["audio", "audio_embeds", "prompt_embeds"]
    content: (
        Any  # a file, an `Address` or a saved tensor; from Python whatever else stands for audio or a tensor
    )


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


class Conversation:
    """Messages, written in a model's format. Special tokens that were typed into them stay text."""

    def __init__(self, messages: Any, model: TextPrompts, options: ChatOptions) -> None:
        if (form := model.chat) is None:
            raise InvalidRequestError("this model cannot chat; use it for transcription", param="model")
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
            raise _refusal("messages must be a list of one or more messages")
        self._model, self._form = model, form
        # Marks that no caller can type.
        self._place, self._quote, end = (f"<{secrets.token_hex(16)}>" for _ in range(3))
        self.media: list[Media] = []
        self._clips = 0
        turns = [*map(self._turn, messages)]
        turns[-1]["content"] += end * options.continue_final_message
        variables = self._quoted(options.chat_template_kwargs or {})
        written = form.render(turns, open_reply=options.add_generation_prompt, variables=variables)
        texts = checks.text("messages", written).partition(end)[0].split(self._place)
        if len(texts) != len(self.media) + 1:
            raise _refusal("the chat template left out or repeated a message that holds embeddings")
        # Before each medium and after the last. Every second piece is a typed special token.
        self._pieces = [*map(self._unquoted, texts)]
        typed = [piece for pieces in self._pieces for piece in pieces[1::2]]
        self.warnings = [
            f"special tokens in the messages, such as {t}, were read as plain text" for t in typed[:1]
        ]

    @property
    def text(self) -> str:
        return (self._model.audio_marker or "").join(map("".join, self._pieces))

    def token_runs(self, add_special_tokens: bool) -> list[list[int]]:
        """Before each medium and after the last."""
        tokenizer = self._model.tokenizer
        runs: list[list[int]] = []
        for pieces in self._pieces:
            runs.append(tokenizer.encode(pieces[0], add_special_tokens and not runs))
            for typed, following in zip(pieces[1::2], pieces[2::2], strict=True):
                runs[-1] += tokenizer.encode_plain(typed) + tokenizer.encode(following, False)
        return runs

    def _turn(self, message: dict[str, Any]) -> Turn:
        _check_keys(message, "role", "content", "name")
        role, content = message.get("role"), message.get("content") or ""
        if not isinstance(role, str) or role not in _ROLES:
            raise _refusal(f"a message's role must be {', '.join(_ROLES)}, not {checks.shown(role)}")
        parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
        has_text = any(isinstance(part, str) and part for part in parts)
        written = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                written.append("\n" * (index > 0 and isinstance(parts[index - 1], str)) + self._quoted(part))
                continue
            self.media.append(part)
            if part.kind == "prompt_embeds":
                written.append(self._place)
            else:
                self._clips += 1
                written.append(self._form.clip_text(self._clips, self._place, alone=not has_text))
        name = {"name": self._quoted(checks.text("messages", message["name"]))} if message.get("name") else {}
        return {"role": _ROLES[role], "content": "".join(written), **name}

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self._quoted, value)]
        if not isinstance(value, str):
            return value
        specials = self._model.tokenizer.special_pattern
        return specials.sub(lambda found: self._quote + found[0].encode().hex() + self._quote, value)

    def _unquoted(self, text: str) -> list[str]:
        pieces = re.split(f"{self._quote}((?:[0-9a-f]{{2}})+){self._quote}", text)
        pieces[1::2] = [bytes.fromhex(piece).decode(errors="replace") for piece in pieces[1::2]]
        return pieces


def _part(part: Any) -> str | Media:
    if not isinstance(part, dict):
        return checks.text("messages", part)
    kind = part.get("type") or next((name for name in _PARTS if name in part), None)
    if kind not in _PARTS:
        raise _refusal(f"a content part must be {', '.join(_PARTS)}, not {checks.shown(kind)}")
    key = "data" if kind == "prompt_embeds" else kind
    _check_keys(part, "type", key, "uuid")  # Clips are recognised by their content, so a uuid adds nothing.
    payload: Any = part.get(key)
    match kind, payload:
        case "text", _:
            return checks.text("messages", payload)
        case "input_audio", {"data": str(data)}:  # Its `format` is not needed: the content tells.
            if data.startswith("data:"):
                raise _refusal("input_audio takes bare base64; a data address goes in an audio_url part")
            return Media("audio", io.BytesIO(from_base64(data, "messages")))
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


def from_base64(data: str, param: str, start: int = 0) -> bytes:
    """In slices, since each call holds the interpreter lock."""
    decoded, left = io.BytesIO(), ""
    try:
        for at in range(start, len(data), _BASE64_SLICE):
            text = left + "".join(data[at : at + _BASE64_SLICE].split())
            whole = len(text) // 4 * 4
            decoded.write(base64.b64decode(text[:whole], validate=True))
            left = text[whole:]
        if left:
            raise ValueError(left)
    except ValueError:
        raise InvalidRequestError("the data is not valid base64", param=param) from None
    return decoded.getvalue()


def _from_url(url: str) -> io.BytesIO | Address:
    if header := re.match(r"data:[^,]{0,200};base64,", url, re.IGNORECASE):
        return io.BytesIO(from_base64(url, "messages", header.end()))
    return Address(url)


def _check_keys(entry: dict[str, Any], *known: str) -> None:
    # Clients send replies back as they came, with empty tool calls and the like.
    for key, value in entry.items():
        if key not in known and value not in (None, [], ""):
            raise _refusal(f"{checks.shown(key)} is not supported in a message")


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="messages")
