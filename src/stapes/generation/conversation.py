"""Writing chat messages as a model's prompt, with their clips and embeddings in between."""

import re
import secrets
from typing import Any

from stapes.config.validation import Text, validate
from stapes.errors import InvalidRequestError
from stapes.generation.messages import ChatOptions, Media, Message, Messages
from stapes.models.chat import ChatMessage
from stapes.models.interfaces import TextPrompts


class Conversation:
    """Messages, written by a model's chat template.

    Special tokens that a caller typed into a message stay plain text, so that no message can pose as the
    end of a turn. They are escaped before the template runs, and tokenised apart afterwards.
    """

    def __init__(self, messages: Any, model: TextPrompts, options: ChatOptions) -> None:
        """`messages` are dictionaries in OpenAI's form, or `Message`s."""
        if model.chat is None:
            raise InvalidRequestError("this model cannot chat; use it for transcription", "model")
        self._model, self._template = model, model.chat
        self._media_mark, self._escape_mark, end_mark = (_random_mark() for _ in range(3))
        self.media: list[Media] = []
        self._num_clips = 0

        turns = [self._turn(message) for message in validate(Messages, "messages", messages)]
        if options.continue_final_message:
            turns[-1]["content"] += end_mark
        variables = self._escape(options.chat_template_kwargs or {})
        rendered = self._template.render(
            turns, add_generation_prompt=options.add_generation_prompt, variables=variables
        )
        texts = validate(Text, "messages", rendered).partition(end_mark)[0].split(self._media_mark)
        if len(texts) != len(self.media) + 1:
            raise InvalidRequestError(
                "the chat template left out or repeated a message that holds embeddings", "messages"
            )
        # The text before each medium and after the last. Every second piece is a typed special token.
        self._pieces = [self._split_escaped(text) for text in texts]
        typed = [piece for pieces in self._pieces for piece in pieces[1::2]]
        self.warnings: list[str] = []
        if typed:
            self.warnings.append(
                f"special tokens in the messages, such as {typed[0]}, were read as plain text"
            )

    @property
    def text(self) -> str:
        """The whole prompt, with the model's audio marker in place of each medium."""
        return (self._model.audio_marker or "").join(map("".join, self._pieces))

    def token_runs(self, add_special_tokens: bool) -> list[list[int]]:
        """The token ids before each medium and after the last."""
        tokenizer = self._model.tokenizer
        runs: list[list[int]] = []
        for pieces in self._pieces:
            runs.append(tokenizer.encode(pieces[0], add_special_tokens and not runs))
            for typed, following in zip(pieces[1::2], pieces[2::2], strict=True):
                runs[-1] += tokenizer.encode_plain(typed) + tokenizer.encode(following, False)
        return runs

    def _turn(self, message: Message) -> ChatMessage:
        """Write a message's parts as one text, and collect its media."""
        parts = [part.read() for part in message.content]
        has_text = any(isinstance(part, str) and part for part in parts)
        texts = []
        for index, part in enumerate(parts):
            if isinstance(part, Media):
                texts.append(self._add_medium(part, alone=not has_text))
                continue
            if index > 0 and isinstance(parts[index - 1], str):
                texts.append("\n")
            texts.append(self._escape(part))
        turn = {"role": "system" if message.role == "developer" else message.role, "content": "".join(texts)}
        if message.name:
            turn["name"] = self._escape(message.name)
        return turn

    def _add_medium(self, medium: Media, *, alone: bool) -> str:
        """Return the text that stands for the medium in its message."""
        self.media.append(medium)
        if medium.kind == "prompt_embeds":
            return self._media_mark
        self._num_clips += 1
        return self._template.clip_text(self._num_clips, self._media_mark, alone=alone)

    def _escape(self, value: Any) -> Any:
        """Replace each special token in a text, or in the texts of a JSON value, with its marked hex."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if not isinstance(value, str):
            return value
        mark = self._escape_mark
        specials = self._model.tokenizer.special_pattern
        return specials.sub(lambda found: mark + found[0].encode().hex() + mark, value)

    def _split_escaped(self, text: str) -> list[str]:
        """Split into ordinary text and, at the odd indices, the special tokens that were escaped."""
        pieces = re.split(f"{self._escape_mark}((?:[0-9a-f]{{2}})+){self._escape_mark}", text)
        pieces[1::2] = [bytes.fromhex(piece).decode(errors="replace") for piece in pieces[1::2]]
        return pieces


def _random_mark() -> str:
    """A text that no caller can guess, and so cannot type."""
    return f"<{secrets.token_hex(16)}>"
