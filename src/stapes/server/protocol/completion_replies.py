"""Generated samples as a chat completion or a text completion, whole or as a stream of events."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal, NotRequired

import msgspec
from fastapi import Response
from typing_extensions import TypedDict

from stapes.generation.outputs import CompletionOutput, FinishReason, Logprob
from stapes.generation.params import SamplingParams
from stapes.generation.prompts import Prompt
from stapes.models.text_tokenizer import TextTokenizer
from stapes.server.protocol.base import doc
from stapes.server.protocol.completions import StreamOptions
from stapes.server.request_context import request_id

# JSON has no infinity. OpenAI writes this for a token that cannot come.
_MIN_LOGPROB = -9999.0

# For one position, by token id: the chosen token first, then the likeliest ones.
_Logprobs = dict[int, Logprob]


class PromptTokensDetails(TypedDict):
    audio_tokens: Annotated[int, doc("the positions that audio takes in the prompts")]


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _Header(TypedDict):
    id: str
    created: Annotated[int, doc("in Unix time")]
    model: str


class _Response(_Header):
    usage: CompletionUsage
    warnings: Annotated[list[str], doc("whatever in the prompts was not taken as it was given")]


class _Chunk(_Header):
    usage: NotRequired[Annotated[CompletionUsage, doc("as stream_options asks")]]
    warnings: NotRequired[Annotated[list[str], doc("in the first event")]]


class _Choice(TypedDict):
    index: Annotated[int, doc("counts through the n samples of each prompt in turn")]
    finish_reason: Annotated[FinishReason | None, doc("null while a stream goes on")]
    stop_reason: Annotated[int | str | None, doc("the caller's stop token or stop text that ended it")]


class ChatLogprob(TypedDict):
    token: str
    logprob: float
    bytes: Annotated[list[int], doc("of UTF-8, and not always a whole character")]


class ChatTokenLogprobs(ChatLogprob):
    top_logprobs: Annotated[list[ChatLogprob], doc("the likeliest first")]


class ChatLogprobs(TypedDict):
    content: list[ChatTokenLogprobs]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str


class ChatDelta(TypedDict):
    role: NotRequired[Annotated[Literal["assistant"], doc("in a choice's first event")]]
    content: str


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None


class ChatCompletionResponse(_Response):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(_Chunk):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class CompletionLogprobs(TypedDict):
    """Lists with one item for each token."""

    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: Annotated[list[int], doc("in characters from the start of the choice's text")]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionResponse(_Response):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class CompletionChunk(_Chunk):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ReplyBuilder(ABC):
    """Builds one request's reply. It has state, since a stream's events depend on those before them."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: str, tokenizer: TextTokenizer, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._params = params
        self._created = int(time.time())
        self._id = f"{self.id_prefix}-{request_id.get()}"  # `response` runs on a thread, without the context.
        self._prompt_tokens = sum(prompt.positions for prompt in prompts)
        self._audio_tokens = sum(prompt.audio_positions for prompt in prompts)
        self._warnings = [warning for prompt in prompts for warning in prompt.warnings]
        self._started: set[int] = set()  # the samples that have had an event
        self._text_offsets: Counter[int] = Counter()  # the characters of each sample so far

    @abstractmethod
    def _choice(self, output: CompletionOutput) -> _Choice: ...

    @abstractmethod
    def _chunk_choice(self, output: CompletionOutput) -> _Choice: ...

    def response(self, outputs: Sequence[CompletionOutput]) -> Response:
        # Encoded one choice at a time, since each call holds the interpreter lock.
        choices = [msgspec.Raw(msgspec.json.encode(self._choice(output))) for output in outputs]
        usage = self._usage(sum(len(output.token_ids) for output in outputs))
        body = {
            **self._header(self.response_object),
            "choices": choices,
            "usage": usage,
            "warnings": self._warnings,
        }
        return Response(msgspec.json.encode(body), media_type="application/json")

    async def events(
        self, outputs: AsyncGenerator[CompletionOutput], options: StreamOptions
    ) -> AsyncGenerator[Mapping[str, object]]:
        header, num_tokens, is_first = self._header(self.chunk_object), 0, True
        async with aclosing(outputs):
            async for output in outputs:
                num_tokens += len(output.token_ids)
                event = {**header, "choices": [self._chunk_choice(output)]}
                if options.continuous_usage_stats:
                    event["usage"] = self._usage(num_tokens)
                if is_first:
                    event["warnings"], is_first = self._warnings, False
                yield event
        if options.include_usage:
            yield {**header, "choices": [], "usage": self._usage(num_tokens)}

    def _header(self, object_name: str) -> dict[str, object]:
        return {"id": self._id, "object": object_name, "created": self._created, "model": self._model}

    def _usage(self, completion_tokens: int) -> CompletionUsage:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"audio_tokens": self._audio_tokens},
        }


class ChatReplyBuilder(ReplyBuilder):
    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, output: CompletionOutput) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": output.text}
        return {**_choice_keys(output), "logprobs": self._logprobs(output), "message": message}

    def _chunk_choice(self, output: CompletionOutput) -> ChatChunkChoice:
        delta: ChatDelta = {"content": output.text}
        if output.index not in self._started:
            self._started.add(output.index)
            delta = {"role": "assistant", "content": output.text}
        return {**_choice_keys(output), "logprobs": self._logprobs(output), "delta": delta}

    def _logprobs(self, output: CompletionOutput) -> ChatLogprobs | None:
        if output.logprobs is None:
            return None
        return {
            "content": [
                {
                    **self._entry(*_chosen(position)),
                    "top_logprobs": [self._entry(*pair) for pair in _ranked(position)],
                }
                for position in output.logprobs
            ]
        }

    def _entry(self, token: int, logprob: Logprob) -> ChatLogprob:
        return {
            "token": logprob.decoded_token,
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class CompletionReplyBuilder(ReplyBuilder):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _choice(self, output: CompletionOutput) -> CompletionChoice:
        return {**_choice_keys(output), "logprobs": self._logprobs(output), "text": output.text}

    def _chunk_choice(self, output: CompletionOutput) -> CompletionChoice:
        return self._choice(output)

    def _logprobs(self, output: CompletionOutput) -> CompletionLogprobs | None:
        if output.logprobs is None:
            return None
        chosen = [_chosen(position) for position in output.logprobs]
        offsets = []
        for token, _ in chosen:
            offsets.append(self._text_offsets[output.index])
            text = self._tokenizer.token_text(token, self._params.skip_special_tokens)
            self._text_offsets[output.index] += len(text)
        return {
            "tokens": [logprob.decoded_token for _, logprob in chosen],
            "token_logprobs": [_finite(logprob) for _, logprob in chosen],
            "top_logprobs": [
                {logprob.decoded_token: _finite(logprob) for logprob in position.values()}
                for position in output.logprobs
            ],
            "text_offset": offsets,
        }


def _choice_keys(output: CompletionOutput) -> _Choice:
    return {"index": output.index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason}


def _chosen(position: _Logprobs) -> tuple[int, Logprob]:
    return next(iter(position.items()))


def _ranked(position: _Logprobs) -> list[tuple[int, Logprob]]:
    """The likeliest tokens in order. The chosen token has no rank unless it is among them."""
    return sorted((pair for pair in position.items() if pair[1].rank), key=lambda pair: pair[1].rank or 0)


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _MIN_LOGPROB)
