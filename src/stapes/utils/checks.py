"""Readers for a caller's values. Each is given a field's name and value, and refuses by that name."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from stapes.errors import InvalidRequestError
from stapes.errors import shown as shown

Reader = Callable[[str, Any], Any]


def refusal(name: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, not {shown(value)}", param=name)


def one_of(*allowed: object) -> Reader:
    def read(name: str, value: Any) -> Any:
        if not any(isinstance(value, type(choice)) and value == choice for choice in allowed):
            raise refusal(name, " or ".join(map(str, allowed)), value)
        return value

    return read


def is_number(value: object, kind: type = float) -> bool:
    """Whether it is a number, and a whole one if `kind` is int. To Python, True and False are both."""
    return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)


def number(kind: type, low: float, high: float | None = None) -> Reader:
    def read(name: str, value: Any) -> Any:
        if not (is_number(value, kind) and low <= value <= (math.inf if high is None else high)):
            span = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise refusal(name, f"{'a whole number' if kind is int else 'a number'} {span}", value)
        return kind(value)

    return read


def list_of(item: Reader) -> Reader:
    def read(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise refusal(name, "a list", value)
        return [item(name, each) for each in value]

    return read


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise InvalidRequestError(f"{name} must be valid Unicode text", param=name)
    return value


boolean = one_of(True, False)
token_ids = list_of(number(int, 0, 2**31))
