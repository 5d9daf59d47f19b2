"""The fields of a JSON request. Each is honoured or refused by name; none is ignored."""

import json
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from fastapi import Request

from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from stapes.generation.prompts import Caller
from stapes.server.json_body import read_json
from stapes.server.request_context import share_of
from stapes.utils import checks
from stapes.utils.threads import off_loop

T = TypeVar("T")

# Fields that clients send out of habit, and the one value of each that asks for nothing.
_ONLY_VALUES: dict[str, Any] = {
    **dict.fromkeys(["echo", "store", "use_beam_search"], False),
    "best_of": 1,
    "length_penalty": 1,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}


class Body:
    """Fields are taken out one by one, and `finish` refuses what is left. A null counts as not set."""

    def __init__(self, fields: dict[str, Any], caller: Caller | None = None) -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self.caller = caller or Caller()

    @classmethod
    async def of(cls, request: Request, limits: RequestLimits) -> Self:
        fields, size = await read_json(request, limits)
        if not isinstance(fields, dict):
            raise InvalidRequestError("the body must be a JSON object")
        return cls(fields, Caller(share_of(request), size))

    async def off_loop(self, work: Callable[[], T]) -> T:
        """For work that grows with the body."""
        return await off_loop(self.caller.size, work)

    def take(self, name: str, read: checks.Reader | None = None, default: Any = None) -> Any:
        if name not in self._fields:
            return default
        value = self._fields.pop(name)
        return read(name, value) if read else value

    def take_all(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._fields.pop(name) for name in names if name in self._fields}

    def finish(self) -> None:
        self.take("user")  # It only labels a request.
        self.take("parallel_tool_calls")  # There are no tools to call.
        for name, value in self._fields.items():
            if name not in _ONLY_VALUES:
                raise InvalidRequestError(
                    f"the field {name[:40]!r} is not supported", param=ascii(name[:40])[1:-1]
                )
            only = _ONLY_VALUES[name]
            if value != only or isinstance(value, bool) != isinstance(only, bool):  # To Python, True is 1.
                raise InvalidRequestError(f"{name} is supported only as {json.dumps(only)}", name)
