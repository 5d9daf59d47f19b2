"""Messages on the socket between the engine and its client: a length, then a list of them in msgpack."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import IO, Any, get_args

from msgspec import msgpack

from stapes.engine.messages import Message
from stapes.engine.sampling import Sampling
from stapes.models.prompt import Part

HEADER_BYTES = 4

# msgspec cannot tell dataclasses apart in a union, so each travels as an extension value with its number.
# They are dataclasses, not its own structs, so that the engine can run where it is not installed.
_KINDS = [*get_args(Message), *get_args(Part), Sampling]
_TUPLE, _TUPLES = len(_KINDS), len(_KINDS) + 1


def frame(messages: Sequence[Message]) -> bytes:
    body = msgpack.encode(_tagged(list(messages)))
    return len(body).to_bytes(HEADER_BYTES) + body


def parse(body: bytes) -> list[Message]:
    messages: list[Message] = msgpack.decode(body, ext_hook=_untagged)
    return messages


def read_frame(stream: IO[bytes]) -> list[Message]:
    """Empty once the other side has gone."""
    body = stream.read(size := int.from_bytes(stream.read(HEADER_BYTES)))
    return parse(body) if body and len(body) == size else []


def _tagged(value: Any) -> Any:
    if is_dataclass(value):
        contents = [_tagged(getattr(value, field.name)) for field in fields(value)]
        return msgpack.Ext(_KINDS.index(type(value)), msgpack.encode(contents))
    if isinstance(value, tuple):
        return msgpack.Ext(
            _TUPLES if value and isinstance(value[0], tuple) else _TUPLE, msgpack.encode(value)
        )
    return [_tagged(item) for item in value] if isinstance(value, list) else value


def _untagged(code: int, data: memoryview) -> Any:
    contents = msgpack.decode(data, ext_hook=_untagged)
    if code == _TUPLES:
        return tuple(map(tuple, contents))
    return tuple(contents) if code == _TUPLE else _KINDS[code](*contents)
