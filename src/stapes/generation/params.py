"""vLLM's sampling parameters, with its defaults."""

from dataclasses import dataclass
from typing import Any

from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError
from stapes.utils import checks

MOST_LOGPROBS = 20
_MOST_SAMPLES = 128


def _texts(name: str, value: Any) -> list[str]:
    texts: list[str] = checks.list_of(checks.text)(name, [value] if isinstance(value, str) else value)
    if not all(texts):
        raise InvalidRequestError(f"{name} cannot hold an empty text", param=name)
    return texts


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise checks.refusal(name, "a mapping from token ids to numbers", value)
    # JSON's keys are text.
    tokens = checks.token_ids(
        name, [int(t) if isinstance(t, str) and t.isdecimal() and len(t) < 11 else t for t in value]
    )
    return dict(
        zip(tokens, checks.list_of(checks.number(float, -100, 100))(name, [*value.values()]), strict=True)
    )


_READERS: dict[str, checks.Reader] = {
    "n": checks.number(int, 1, _MOST_SAMPLES),
    "max_tokens": checks.number(int, 1),
    "min_tokens": checks.number(int, 0),
    "logprobs": checks.number(int, 0, MOST_LOGPROBS),
    "logit_bias": _biases,
    **dict.fromkeys(["stop", "bad_words"], _texts),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids"], checks.token_ids),
    **dict.fromkeys(["ignore_eos", "skip_special_tokens", "include_stop_str_in_output"], checks.boolean),
    **dict.fromkeys(["detokenize", "spaces_between_special_tokens"], checks.one_of(True)),
    "prompt_logprobs": checks.one_of(None),
}
_NEVER_NONE = ("n", "min_tokens")


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt's tokens too; the next two do not
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None for as many as fit
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # Accepted only at these values, at which they ask for nothing.
    prompt_logprobs: None = None
    detokenize: bool = True
    spaces_between_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name, read in _READERS.items():
            if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
                setattr(self, name, read(name, value))
        if self.allowed_token_ids == []:
            raise InvalidRequestError("allowed_token_ids allows nothing", param="allowed_token_ids")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError("min_tokens is more than max_tokens", param="min_tokens")
        self.sampling(0)

    def sampling(self, random_seed: int) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__dataclass_fields__}
        return Sampling(**given | {"seed": random_seed if self.seed in (None, -1) else self.seed})
