"""The bodies of chat completions, text completions, /tokenize and /detokenize.

The replies of the first two are in completion_replies.py.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, SkipValidation, model_validator
from typing_extensions import TypedDict

from stapes.config.validation import Range, Text, TokenId, TokenIds
from stapes.errors import InvalidRequestError
from stapes.generation.messages import ChatOptions, Messages
from stapes.generation.params import MAX_LOGPROBS, GenerationFields
from stapes.server.protocol.base import JsonRequest, ModelRequest, NoOpFields, Priority, doc, reported_as

_ADD_SPECIAL_TOKENS = "let the tokenizer add its own tokens, such as one that begins a text"
_MESSAGES = "the conversation, with its text, audio and embeddings"


class StreamOptions(JsonRequest):
    include_usage: Annotated[bool, reported_as("include_usage")] = Field(
        False, description="end with an event that has the usage and no choices"
    )
    continuous_usage_stats: Annotated[bool, reported_as("continuous_usage_stats")] = Field(
        False, description="put the usage so far in every event"
    )


class GenerationRequest(ModelRequest, NoOpFields, GenerationFields):
    """What chat and text completions share."""

    priority: Priority = 0
    stream: bool = Field(False, description="send the text as it is generated")
    stream_options: StreamOptions = Field(
        default_factory=lambda: StreamOptions.parse({}), description="only with stream"
    )

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        options = self.stream_options
        if (options.include_usage or options.continuous_usage_stats) and not self.stream:
            raise InvalidRequestError("stream_options needs stream=true", "stream_options")
        return self

    def sampling_fields(self) -> dict[str, Any]:
        """Returns the sampling fields that the caller set. The checkpoint has defaults for the rest."""
        return self.given(GenerationFields)


class ChatCompletionRequest(GenerationRequest, ChatOptions):
    """A conversation to continue. A null counts as not set.

    The checkpoint's generation_config.json can change the defaults of temperature, top_p, top_k, min_p and
    repetition_penalty.
    """

    max_tokens: Annotated[int, Range(1)] | None = Field(
        None, description="the most tokens to generate (default: as many as fit)"
    )
    max_completion_tokens: Annotated[int, Range(1)] | None = Field(None, description="replaces max_tokens")
    logprobs: bool = Field(False, description="report each token's log probability")
    top_logprobs: Annotated[int, Range(0, MAX_LOGPROBS)] = Field(
        0, description="report this many alternatives for each token too; it needs logprobs"
    )
    add_special_tokens: bool = Field(False, description=_ADD_SPECIAL_TOKENS)
    messages: Messages = Field(description=_MESSAGES)

    @model_validator(mode="before")
    @classmethod
    def _drop_replaced_max_tokens(cls, data: Any) -> Any:
        """A client that sends both may have left a placeholder, such as 0, in the older field."""
        if isinstance(data, dict) and data.get("max_completion_tokens") is not None:
            return data | {"max_tokens": None}
        return data

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return self

    def sampling_fields(self) -> dict[str, Any]:
        return super().sampling_fields() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class CompletionRequest(GenerationRequest):
    """One prompt or several to continue. A null counts as not set.

    The checkpoint's generation_config.json can change the defaults of temperature, top_p, top_k, min_p and
    repetition_penalty.
    """

    # `PromptBuilder.from_input` validates each prompt, as it does for the Python API.
    prompt: SkipValidation[str | list[TokenId] | list[str | list[TokenId]] | None] = Field(
        None, description="text, token ids, or a list of either"
    )
    prompt_embeds: SkipValidation[str | list[str] | None] = Field(
        None,
        description="a tensor of (tokens, hidden size), saved by torch.save and in base64, or a list of "
        "them; it needs --enable-prompt-embeds",
    )
    add_special_tokens: bool = Field(True, description=_ADD_SPECIAL_TOKENS)

    @property
    def num_prompts(self) -> int:
        return len(self._tensors()) + len(self._prompts())

    def inputs(self) -> Iterator[dict[str, Any]]:
        """Gives the prompts as `LLM.generate` takes them, with the embeddings first."""
        for tensor in self._tensors():
            yield {"prompt_embeds": tensor}
        for prompt in self._prompts():
            yield {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt}

    def _tensors(self) -> Sequence[object]:
        tensors = self.prompt_embeds or []
        return tensors if isinstance(tensors, list) else [tensors]

    def _prompts(self) -> Sequence[object]:
        prompts = self.prompt or []
        is_one = not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int))
        return [prompts] if is_one else prompts


class TokenizeTextRequest(ModelRequest):
    """A text to tokenize."""

    return_token_strs: bool = Field(False, description="give each token's text too")
    add_special_tokens: bool = Field(True, description=_ADD_SPECIAL_TOKENS)
    prompt: Text = Field(description="the text")


class TokenizeChatRequest(ModelRequest, ChatOptions):
    """A conversation to write in the model's chat format, and tokenize."""

    return_token_strs: bool = Field(False, description="give each token's text too")
    add_special_tokens: bool = Field(False, description=_ADD_SPECIAL_TOKENS)
    messages: Messages = Field(description=_MESSAGES)


def parse_tokenize_request(fields: dict[str, Any]) -> TokenizeTextRequest | TokenizeChatRequest:
    """Validates the body of /tokenize as a text if it has a `prompt`, and otherwise as a conversation."""
    if fields.get("prompt") is not None:
        return TokenizeTextRequest.parse(fields)
    return TokenizeChatRequest.parse(fields)


class TokenizeResponse(TypedDict):
    count: Annotated[int, doc("the prompt's positions; those of audio and embeddings have no token")]
    max_model_len: int
    tokens: list[int]
    token_strs: Annotated[list[str] | None, doc("with return_token_strs")]


class DetokenizeRequest(ModelRequest):
    """Tokens to turn into text."""

    tokens: TokenIds = Field(description="ids in the model's vocabulary")


class DetokenizeResponse(TypedDict):
    prompt: str
