"""Fields that arrive as bytes: the text parts of a form, and the query string."""

import io
from collections.abc import Collection
from urllib.parse import parse_qsl

from starlette.requests import HTTPConnection

from stapes.errors import InvalidRequestError, shown


def field_text(name: str, data: bytes | bytearray) -> str:
    """Decodes it as a text file, which it may be: curl sends one as it is for `-F 'hotwords=<list.txt'`."""
    # UTF-16 without a byte-order mark can pass for UTF-8, but for its zeros.
    if b"\0" in data:
        raise _not_utf8(name, "UTF-16")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise _not_utf8(name, "Windows-1252 or UTF-16") from None


def _not_utf8(name: str, likely: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name[:40]} is not UTF-8 text, and may be {likely}; save or send it in the encoding UTF-8",
        name[:40],
    )


def query_fields(connection: HTTPConnection) -> list[tuple[str, str]]:
    # Latin-1 keeps each byte. Starlette would replace those that are not UTF-8, in silence.
    query = connection.scope["query_string"].decode("latin-1")
    pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    # An empty value means "not set", as in a form. A bare name, as in `?stream`, would be taken for one.
    for bare in (part for part in query.split("&") if part and "=" not in part):
        raise InvalidRequestError(f"{shown(bare)} in the query string needs = and a value", bare[:40])
    return [(name, field_text(name, value.encode("latin-1"))) for name, value in pairs if value]


def take_query(connection: HTTPConnection, allowed: Collection[str], remedy: str) -> dict[str, str]:
    """For a route that takes only some fields there, each at most once."""
    fields: dict[str, str] = {}
    for name, value in query_fields(connection):
        if name not in allowed:
            raise InvalidRequestError(
                f"{shown(name)} cannot be given in the query string; {remedy}", name[:40]
            )
        if fields.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name} must be given once", name)
    return fields


async def refuse_query(connection: HTTPConnection) -> None:
    """A dependency of the routes that read no query string."""
    take_query(connection, (), "this route reads none")
