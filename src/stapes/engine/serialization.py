"""Messages as bytes on a socket. Each frame is a length, then a list of messages in msgpack."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import IO, Any, get_args

from msgspec import msgpack

from stapes.engine.messages import Message
from stapes.engine.sampling import Sampling
from stapes.models.prompt import Boosts, Part

HEADER_BYTES = 4

# msgspec cannot tell dataclasses apart in a union, so each travels as an extension value with its index here.
_TYPES = [*get_args(Message), *get_args(Part), Sampling, Boosts]
_CODES = {kind: code for code, kind in enumerate(_TYPES)}
_FIELDS = {kind: [field.name for field in fields(kind)] for kind in _TYPES}


def encode_frame(messages: Sequence[Message]) -> bytes:
    body = msgpack.encode(_tagged(messages))
    return len(body).to_bytes(HEADER_BYTES) + body


def decode_body(body: bytes) -> list[Message]:
    """The messages of a frame, from what follows its header. Their sequences arrive as tuples."""
    messages: list[Message] = msgpack.decode(body, ext_hook=_untagged)
    return messages


def read_frame(stream: IO[bytes]) -> list[Message]:
    """Block for the next frame's messages. There are none once the other side has gone."""
    size = int.from_bytes(stream.read(HEADER_BYTES))
    body = stream.read(size)
    return decode_body(body) if body and len(body) == size else []


def _tagged(value: Any) -> Any:
    if (kind := type(value)) in _CODES:
        contents = [_tagged(getattr(value, name)) for name in _FIELDS[kind]]
        return msgpack.Ext(_CODES[kind], msgpack.encode(contents))
    # The first item stands for all, so that thousands of token ids are not visited one by one.
    if isinstance(value, list | tuple) and value and is_dataclass(value[0]):
        return [_tagged(item) for item in value]
    return value


def _untagged(code: int, data: memoryview) -> Any:
    return _TYPES[code](*map(_as_tuples, msgpack.decode(data, ext_hook=_untagged)))


def _as_tuples(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(map(_as_tuples, value)) if value and isinstance(value[0], list) else tuple(value)
