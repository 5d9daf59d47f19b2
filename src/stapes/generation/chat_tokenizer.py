"""The tokenizer that `LLM.get_tokenizer` gives: a model's own, which can also write its conversations."""

from typing import Any

from stapes.generation.conversation import Conversation
from stapes.generation.messages import ChatOptions
from stapes.models.interfaces import TextPrompts

_EMPTY_CLIP = {"type": "input_audio", "input_audio": {"data": ""}}


class ChatTokenizer:
    """Passes on the model's tokenizer, and adds `apply_chat_template` as transformers has it."""

    def __init__(self, model: TextPrompts) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.tokenizer, name)

    def __len__(self) -> int:
        return len(self._model.tokenizer)

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """Write a conversation as a prompt, in token ids or as text.

        A part of type `audio` becomes the model's marker, for a clip in `multi_modal_data`.
        """
        options = ChatOptions.parse(
            {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "chat_template_kwargs": variables,
            }
        )
        prompt = Conversation(_without_audio(conversation), self._model, options)
        if not tokenize:
            return prompt.text
        marker = self._model.tokenizer.encode(self._model.audio_marker or "", False)
        tokens, *later_runs = prompt.token_runs(add_special_tokens=False)
        for run in later_runs:
            tokens += marker + run
        return tokens


def _without_audio(value: Any) -> Any:
    """Replace each `audio` part with an empty clip, which holds its place in the prompt."""
    match value:
        case {"type": "audio"}:
            return _EMPTY_CLIP
        case {"content": list(parts)}:
            return {**value, "content": _without_audio(parts)}
        case list():
            return [*map(_without_audio, value)]
    return value
