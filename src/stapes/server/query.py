"""Reading the query string, and decoding the text of any field that arrives as bytes."""

import io
from collections.abc import Collection
from urllib.parse import parse_qsl

from starlette.requests import HTTPConnection

from stapes.config.validation import MAX_PARAM_CHARS
from stapes.errors import InvalidRequestError, shown


def decode_field(name: str, data: bytes | bytearray) -> str:
    """Decodes a field like a text file, which it may be: curl sends one for `-F 'hotwords=<list.txt'`."""
    # UTF-16 without a byte-order mark can be valid UTF-8. Its zero bytes give it away.
    if b"\0" in data:
        raise _not_utf8(name, "UTF-16")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise _not_utf8(name, "Windows-1252 or UTF-16") from None


def _not_utf8(name: str, likely_encoding: str) -> InvalidRequestError:
    param = name[:MAX_PARAM_CHARS]
    return InvalidRequestError(
        f"{param} is not UTF-8 text, and may be {likely_encoding}; save or send it in the encoding UTF-8",
        param,
    )


def query_fields(connection: HTTPConnection) -> list[tuple[str, str]]:
    """Returns the query string's fields, without the empty ones. As in a form, empty means "not set"."""
    # Latin-1 keeps each byte. Starlette would silently replace those that are not UTF-8.
    query = connection.scope["query_string"].decode("latin-1")
    for part in query.split("&"):
        if part and "=" not in part:  # `?stream` would otherwise pass for an empty field, and be ignored.
            message = f"{shown(part)} in the query string needs = and a value"
            raise InvalidRequestError(message, part[:MAX_PARAM_CHARS])
    pairs = parse_qsl(query, encoding="latin-1")
    return [(name, decode_field(name, value.encode("latin-1"))) for name, value in pairs]


def read_query(connection: HTTPConnection, allowed: Collection[str], remedy: str) -> dict[str, str]:
    """Returns the query string's fields. Refuses any that is not allowed, or that has two values."""
    fields: dict[str, str] = {}
    for name, value in query_fields(connection):
        if name not in allowed:
            message = f"{shown(name)} cannot be given in the query string; {remedy}"
            raise InvalidRequestError(message, name[:MAX_PARAM_CHARS])
        if fields.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name} must be given once", name)
    return fields


async def refuse_query(connection: HTTPConnection) -> None:
    """Refuses any field in the query string. It is a dependency of the routes that read none."""
    read_query(connection, (), "this route reads none")
