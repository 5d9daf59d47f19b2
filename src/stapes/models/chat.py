"""Chat templates: how each model writes a conversation as text."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn, Protocol

from stapes.errors import InvalidRequestError
from stapes.models.files import ModelFiles
from stapes.models.text_tokenizer import TextTokenizer

ChatMessage = dict[str, str]  # role, content and perhaps a name


class ChatFormat(Protocol):
    """How one model writes a conversation as text."""

    def clip_text(self, number: int, placeholder: str, *, alone: bool) -> str:
        """The text for the conversation's clip `number`, counted from 1, with `placeholder` for its audio.

        The clip is `alone` if its message has no text.
        """

    def render(
        self, messages: list[ChatMessage], *, add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        """Write the conversation. With `add_generation_prompt`, it ends where the reply begins."""


@dataclass(frozen=True)
class ChatML:
    """The audio models' format. Their own templates can drop a user's text, so they are not used."""

    system: str  # the system message, for a conversation that has none
    clip: str  # a format string with {number} and {placeholder}
    instruction: str = ""  # goes before a clip that is alone, if the model needs one

    def clip_text(self, number: int, placeholder: str, *, alone: bool) -> str:
        text = self.clip.format(number=number, placeholder=placeholder)
        return self.instruction + text if alone else text

    def render(
        self, messages: list[ChatMessage], *, add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        if variables:
            raise InvalidRequestError("this model's chat format has no variables", "chat_template_kwargs")
        if any("name" in message for message in messages):
            raise InvalidRequestError("this model's chat format has no place for a name", "messages")
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        text = "".join(
            f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages
        )
        return text + "<|im_start|>assistant\n" if add_generation_prompt else text


class TemplateFormat:
    """A text model's own Jinja template, run in a sandbox."""

    def __init__(self, files: ModelFiles, tokenizer: TextTokenizer) -> None:
        source = tokenizer.config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if source is None and (path := files.find("chat_template.jinja")):
            source = path.read_text(encoding="utf-8")
        self._source = source
        self._tokens = {role: tokenizer.special(role) or "" for role in ("bos_token", "eos_token")}
        self._template: Any = None

    def clip_text(self, number: int, placeholder: str, *, alone: bool) -> str:
        raise InvalidRequestError("this model takes no audio", param="messages")

    def render(
        self, messages: list[ChatMessage], *, add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self._source is None:
            raise InvalidRequestError("this model has no chat template; send it a plain prompt", "messages")
        arguments = {"messages": messages, "add_generation_prompt": add_generation_prompt, **self._tokens}
        try:
            if self._template is None:
                sandbox = ImmutableSandboxedEnvironment(
                    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
                )
                sandbox.globals |= {"raise_exception": _raise, "strftime_now": _now}
                self._template = sandbox.from_string(self._source)
            return str(self._template.render(variables | arguments))
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(f"the chat template failed: {error}", param="messages") from None


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
