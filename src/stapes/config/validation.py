"""The base of every pydantic model in Stapes, and the field types that they share.

By default pydantic converts text to numbers, takes `nan`, `true` for an integer and lone surrogates, and
lists every bad field. `Schema` and these types refuse such values, and report the first fault as one plain
sentence: "beam_size must be a whole number from 1 to 16, not 0".

A validator refuses a value in one of two ways. A `ValueError` is the rest of a sentence that begins with
the field's name, such as "cannot be empty". An `InvalidRequestError` keeps its own message and `param`.

The engine's process and the audio workers never import this module; they get plain dataclasses.
"""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from stapes.errors import InvalidRequestError, shown, suggestion

T = TypeVar("T")

MAX_PARAM_CHARS = 40  # of an unknown name that an error repeats; longer than any real field's

_SURROGATE = re.compile("[\ud800-\udfff]")
# What a value must be, by the type of pydantic's error.
_EXPECTED = {
    "bool_type": "True or False",
    "dict_type": "a JSON object",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_attributes_type": "an object",
    "model_type": "an object",
    "none_required": "None",
}


class Schema(BaseModel):
    """Fields that come from a caller. Use `parse`, which raises Stapes' own error."""

    # A schema is built when it is first used, so that a command pays only for those that it needs.
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )
    none_is_default: ClassVar[bool] = True

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate a dictionary. The error's `param` is the top-level field at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise first_error(error) from None

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        """Refuse a key that is no field. An override may return instead, which drops the key."""
        raise InvalidRequestError(
            f"the field {shown(name)} is not supported{suggestion(name, accepted_names(cls))}",
            ascii(name[:MAX_PARAM_CHARS])[1:-1],
        )

    def given(self, part: type["Schema"] | None = None) -> dict[str, Any]:
        """The fields that the caller set. With `part`, only those which that schema has too."""
        names = (part or type(self)).model_fields
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    @model_validator(mode="before")
    @classmethod
    def _select_known(cls, data: Any) -> Any:
        """Stop at the first unknown key, where pydantic would make an error for each of a million."""
        if not isinstance(data, dict):
            return data
        names, known = accepted_names(cls), {}
        for name, value in data.items():
            if name not in names:
                cls.handle_unknown(str(name), value)
            elif value is not None or not cls.none_is_default:
                known[name] = value
        return known


@cache
def accepted_names(schema: type[Schema]) -> frozenset[str]:
    """The keys that a schema takes: each field's aliases, or else its name."""
    names: list[object] = []
    for name, field in schema.model_fields.items():
        alias = field.validation_alias
        names += alias.choices if isinstance(alias, AliasChoices) else [alias or name]
    return frozenset(map(str, names))


def validate(annotation: Hashable, name: str, value: object) -> Any:
    """Validate one value that belongs to no schema, as in `validate(TokenIds, "prompt", value)`."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise first_error(error, name) from None


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return TypeAdapter(annotation)
    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def first_error(error: ValidationError, name: str | None = None) -> InvalidRequestError:
    """Turn pydantic's first complaint into our error. `name` is what the validated value is called."""
    details = error.errors(include_url=False)[0]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        return InvalidRequestError(str(cause), cause.param)
    path = [part for part in (name, *details["loc"]) if isinstance(part, str)]
    # A tagged union puts its tag before a field of the same name.
    subject = ".".join(part for part, _ in groupby(path)) or "the body"
    return InvalidRequestError(f"{subject} {cause or _complaint(details)}", path[0] if path else None)


def _complaint(details: ErrorDetails) -> str:
    kind, value = details["type"], details["input"]
    if kind == "missing":
        return "is required"
    if kind in ("string_type", "string_unicode"):
        return "must be valid Unicode text"
    if kind == "literal_error":
        expected = _any_of(re.split(", | or ", details["ctx"]["expected"].replace("'", "")))
    else:
        expected = _EXPECTED.get(kind) or details["msg"].removeprefix("Input should be ")
    return str(must_be(expected, value))


def _any_of(choices: list[str]) -> str:
    return " or ".join(choices) if len(choices) <= 2 else f"one of {', '.join(choices)}"


def must_be(expected: str, value: object) -> ValueError:
    """The error for a validator to raise. The field's name is put in front of it."""
    return ValueError(f"must be {expected}, not {shown(value)}")


def is_integer(value: object) -> bool:
    """Whether it is a whole number, of Python's or numpy's. Python counts True as one; we do not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _to_int(value: Any) -> Any:
    return int(value) if type(value) is not int and is_integer(value) else value


def _to_float(value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            return float(value)
    raise ValueError("is not a number")


@dataclass(frozen=True)
class Range:
    """The bounds of a number, as in `Annotated[int, Range(1, 16)]`. `exclusive` leaves out `low` itself.

    Unlike `Field(ge=..., le=...)`, it takes numpy's numbers, and every refusal states the whole range.
    """

    low: int | None = None
    high: int | None = None
    exclusive: bool = False

    def __get_pydantic_core_schema__(self, source: type, _: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        bounds: dict[str, Any] = {"gt" if self.exclusive else "ge": self.low, "le": self.high}
        number: core_schema.CoreSchema
        convert: Callable[[Any], Any]
        if source is int:
            noun, convert = "a whole number", _to_int
            number = core_schema.int_schema(strict=True, **bounds)
        else:
            noun, convert = "a number", _to_float
            number = core_schema.float_schema(strict=True, allow_inf_nan=False, **bounds)
        return core_schema.custom_error_schema(
            core_schema.no_info_before_validator_function(convert, number),
            custom_error_type="number_range",
            custom_error_message=noun + self._describe(),
        )

    def _describe(self) -> str:
        if self.low is None:
            return "" if self.high is None else f" of at most {self.high}"
        if self.exclusive:
            return f" above {self.low}" + ("" if self.high is None else f" and at most {self.high}")
        return f" of at least {self.low}" if self.high is None else f" from {self.low} to {self.high}"


def only(*allowed: object) -> BeforeValidator:
    """Allow just these values, each in its own type. A bare `Literal[True]` would also take 1."""

    def check(value: object) -> object:
        if not any(type(value) is type(choice) and value == choice for choice in allowed):
            raise must_be(_any_of([*map(str, allowed)]), value)
        return value

    return BeforeValidator(check)


def valid_text(value: object) -> str:
    """Refuse all but text that can be written as UTF-8. JSON can escape half of a surrogate pair."""
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise ValueError("must be valid Unicode text")
    return value


def _tuple_to_list(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


Text = Annotated[str, AfterValidator(valid_text)]
# A list or a tuple. Validation stops at the first bad item.
ListOf = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_tuple_to_list)]
TokenId = Annotated[int, Range(0, 2**31)]
TokenIds = ListOf[TokenId]
