"""A sample as a choice of a chat completion or of a text completion."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from stapes.generation.outputs import CompletionOutput, Logprob
from stapes.generation.params import SamplingParams
from stapes.models.text_tokenizer import TextTokenizer
from stapes.server.request_context import request_id

# JSON has no infinity. OpenAI writes this for a token that cannot come.
_LOWEST_LOGPROB = -9999.0


class Shape(ABC):
    """One for each reply, since a stream's frames depend on those before them."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, tokenizer: TextTokenizer, params: SamplingParams) -> None:
        self._skips_special = params.skip_special_tokens
        self._tokenizer = tokenizer
        self._sent: Counter[int] = Counter()  # for each sample: frames of a chat, or characters of a text
        self.head = {
            "id": f"{self.id_prefix}-{request_id.get()}",
            "object": self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def whole(self, output: CompletionOutput) -> dict[str, Any]: ...

    @abstractmethod
    def part(self, output: CompletionOutput) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: list[dict[int, Logprob]]) -> dict[str, Any]: ...

    def _common(self, output: CompletionOutput) -> dict[str, Any]:
        return {
            "index": output.index,
            "logprobs": None if output.logprobs is None else self._logprobs(output.index, output.logprobs),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }


class ChatShape(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, output: CompletionOutput) -> dict[str, Any]:
        return {**self._common(output), "message": {"role": "assistant", "content": output.text}}

    def part(self, output: CompletionOutput) -> dict[str, Any]:
        role = {} if self._sent[output.index] else {"role": "assistant"}
        self._sent[output.index] += 1
        return {**self._common(output), "delta": {**role, "content": output.text}}

    def _logprobs(self, index: int, entries: list[dict[int, Logprob]]) -> dict[str, Any]:
        return {
            "content": [
                {
                    **self._entry(*next(iter(entry.items()))),
                    "top_logprobs": [self._entry(*pair) for pair in _ranked(entry)],
                }
                for entry in entries
            ]
        }

    def _entry(self, token: int, found: Logprob) -> dict[str, Any]:
        return {
            "token": found.decoded_token,
            "logprob": _finite(found),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class CompletionShape(Shape):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, output: CompletionOutput) -> dict[str, Any]:
        return {**self._common(output), "text": output.text}

    part = whole

    def _logprobs(self, index: int, entries: list[dict[int, Logprob]]) -> dict[str, Any]:
        chosen = [next(iter(entry.values())) for entry in entries]
        offsets = []
        for entry in entries:
            offsets.append(self._sent[index])
            self._sent[index] += len(self._tokenizer.token_text(next(iter(entry)), self._skips_special))
        return {
            "tokens": [found.decoded_token for found in chosen],
            "token_logprobs": [_finite(found) for found in chosen],
            "top_logprobs": [
                {found.decoded_token: _finite(found) for found in entry.values()} for entry in entries
            ],
            "text_offset": offsets,
        }


def _ranked(entry: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted((pair for pair in entry.items() if pair[1].rank), key=lambda pair: pair[1].rank or 0)


def _finite(found: Logprob) -> float:
    return max(found.logprob, _LOWEST_LOGPROB)
