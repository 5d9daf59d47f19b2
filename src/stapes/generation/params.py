"""vLLM's sampling parameters, with its defaults."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PlainValidator, ValidationInfo

from stapes.config.sampling import SamplingFields, Temperature
from stapes.config.validation import ListOf, Range, Schema, Text, TokenIds, must_be, only, validate
from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError

MAX_LOGPROBS = 20  # the largest `top_logprobs` at OpenAI
_MAX_SAMPLES = 128  # the largest `n` at OpenAI
_MAX_TOKEN_ID_DIGITS = 10  # of 2**31

_Bias = Annotated[float, Range(-100, 100)]


def _non_empty_texts(value: object, info: ValidationInfo) -> list[str]:
    listed = [value] if isinstance(value, str) else value
    texts: list[str] = validate(ListOf[Text], str(info.field_name), listed)
    if not all(texts):
        raise ValueError("cannot hold an empty text")
    return texts


def _biases(value: object) -> dict[int, float]:
    if not isinstance(value, dict):
        raise must_be("a mapping from token ids to numbers", value)
    # Keys and values are validated as lists, which stop at the first bad item.
    tokens = validate(TokenIds, "logit_bias", [_from_json_key(key) for key in value])
    biases = validate(ListOf[_Bias], "logit_bias", list(value.values()))
    return dict(zip(tokens, biases, strict=True))


def _from_json_key(key: object) -> object:
    """JSON's keys are text, so a token id arrives as its digits."""
    is_digits = isinstance(key, str) and key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS
    return int(str(key)) if is_digits else key


_Texts = Annotated[list[str], PlainValidator(_non_empty_texts, json_schema_input_type=str | list[str])]
_Biases = Annotated[dict[int, float], PlainValidator(_biases, json_schema_input_type=dict[str, _Bias])]
_AlwaysTrue = Annotated[Literal[True], only(True)]


class _OutputFields(Schema):
    n: Annotated[int, Range(1, _MAX_SAMPLES)] = Field(1, description="how many completions to generate")
    max_tokens: Annotated[int, Range(1)] | None = Field(16, description="the most tokens to generate")
    min_tokens: Annotated[int, Range(0)] = Field(0, description="tokens to generate before any stop counts")
    logprobs: Annotated[int, Range(0, MAX_LOGPROBS)] | None = Field(
        None, description="report each token's log probability, and those of this many alternatives"
    )
    logit_bias: _Biases | None = Field(None, description="added to the logits of these token ids")
    stop: _Texts | None = Field(None, description="texts that end the output")
    bad_words: _Texts | None = Field(None, description="words that are never generated")
    stop_token_ids: TokenIds | None = Field(None, description="tokens that end the output")
    allowed_token_ids: TokenIds | None = Field(None, description="generate only these tokens")
    ignore_eos: bool | None = Field(False, description="go on after the model's own end token")
    skip_special_tokens: bool | None = Field(True, description="leave special tokens out of the text")
    include_stop_str_in_output: bool | None = Field(False, description="keep the stop text in the output")
    # vLLM's clients send these. They are accepted only at the values that ask for nothing.
    detokenize: _AlwaysTrue | None = Field(True, description="supported only as true")
    spaces_between_special_tokens: _AlwaysTrue | None = Field(True, description="supported only as true")
    prompt_logprobs: None = Field(None, description="supported only as null")


class GenerationFields(SamplingFields, _OutputFields):
    """The fields of `SamplingParams`, which chat and completion requests share."""

    temperature: Temperature = Field(1.0, description=SamplingFields.model_fields["temperature"].description)


class _PythonFields(GenerationFields):
    """In Python, None is a value of its own: `max_tokens=None` is not the default of 16."""

    none_is_default: ClassVar[bool] = False


@dataclass(kw_only=True)
class SamplingParams:
    """How `LLM.generate` and `LLM.chat` choose tokens, and when they stop.

    `GenerationFields` validates and describes the fields. This class stays a dataclass, so that callers
    have a typed constructor and `dataclasses.replace`.
    """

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
        given = {name: getattr(self, name) for name in GenerationFields.model_fields}
        for name, value in _PythonFields.parse(given):
            setattr(self, name, value)
        if self.allowed_token_ids == []:
            raise InvalidRequestError("allowed_token_ids allows nothing", "allowed_token_ids")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError("min_tokens is more than max_tokens", "min_tokens")

    def sampling(self, random_seed: int) -> Sampling:
        """The engine's part of these parameters. As in vLLM, a seed of -1 is the same as none."""
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        if self.seed in (None, -1):
            values["seed"] = random_seed
        return Sampling(**values)
