"""What generation gives, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token that was drawn from outside the likeliest few
    decoded_token: str


@dataclass(kw_only=True)
class CompletionOutput:
    """A whole sample, or in a stream the part of it that is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the likeliest
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the caller's stop token or text that ended it

    def extend(self, more: "CompletionOutput") -> None:
        """Append the next part of the same sample."""
        self.text += more.text
        self.token_ids += more.token_ids
        self.cumulative_logprob += more.cumulative_logprob
        if more.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += more.logprobs
        self.finish_reason, self.stop_reason = more.finish_reason, more.stop_reason


@dataclass(kw_only=True)
class RequestOutput:
    """A prompt and its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_prompt_tokens: int  # positions, those of audio and embeddings included
    warnings: list[str]
    finished: bool = True
    metrics: None = None
