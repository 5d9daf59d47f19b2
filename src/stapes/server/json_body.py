"""Reading JSON. It is measured as it arrives, and refused before it is parsed if that would cost too much."""

import json
from functools import partial
from typing import Any

import msgspec
import numpy as np
from fastapi import Request

from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from stapes.server.request_context import share_of
from stapes.utils.threads import off_loop

# Each byte of a body is held three times: as it came, as text, and as the clip that the text encodes.
_BODY_COPIES = 3
# About what Python's object takes for each value, with its place in a list or a dictionary.
_BYTES_PER_VALUE = 100
# A body up to this size that msgspec refuses is tried with the standard parser. That one is slower, but also
# reads NaN and broken surrogates, so that the refusal can name their field.
_MAX_LENIENT_BYTES = 1 << 20
# A large frame is measured in slices, since measuring needs several times a slice's size in memory.
_SCAN_SLICE_BYTES = 1 << 20
# Where a message holds base64, which does not count as text.
_MEDIA_KEYS = ("data", "url", "audio_url", "audio_embeds")
# In choosing a thread for a body's work, this many bytes count as one character of text. Parsing and base64
# take far less time for a byte than tokenizing does.
_BYTES_PER_WORK_UNIT = 64
# A shorter frame is decoded on the event loop. Most are a fraction of a second of audio, and come too often
# to be worth a thread.
MAX_INLINE_FRAME_CHARS = 1 << 16


class JsonScanner:
    """Counts the values and the nesting depth of JSON that arrives in pieces, without parsing it."""

    def __init__(self) -> None:
        self.num_values = self.max_depth = self._depth = 0
        self._in_string = False
        self._escape = b""  # a backslash at the end of the last piece

    def feed(self, piece: bytes) -> None:
        # Without escaped backslashes and quotes, every quote that is left opens or closes a string.
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        if self._in_string and b'"' not in plain:
            return
        codes = np.frombuffer(plain, np.uint8)
        if not len(codes):
            return
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ self._in_string
        self._in_string, outside = bool(in_string[-1]), codes[~in_string]
        opens, closes = (np.isin(outside, list(brackets)) for brackets in (b"[{", b"]}"))
        depths = self._depth + np.cumsum(opens.astype(np.int32) - closes)
        self.num_values += int(opens.sum() + (outside == ord(",")).sum())
        if len(depths):
            self.max_depth, self._depth = max(self.max_depth, int(depths.max())), int(depths[-1])

    def check(self, limits: RequestLimits) -> None:
        limits.check("max_json_depth", self.max_depth, "the body is nested deeper than the limit of {}")
        limits.check("max_json_values", self.num_values, "the body has more than the limit of {} values")


async def read_json_object(request: Request, limits: RequestLimits) -> tuple[dict[str, Any], int]:
    """Returns the body's fields, and its size as `off_loop` takes it. An empty body has no fields."""
    too_large = "the body is larger than the limit of {} bytes"
    limits.check("max_json_bytes", int(request.headers.get("content-length", 0)), too_large)
    body, scanner, share = bytearray(), JsonScanner(), share_of(request)
    async for chunk in request.stream():
        limits.check("max_json_bytes", len(body) + len(chunk), too_large)
        values_before = scanner.num_values
        scanner.feed(chunk)
        scanner.check(limits)
        share.take(_BODY_COPIES * len(chunk) + _BYTES_PER_VALUE * (scanner.num_values - values_before))
        body += chunk
    size = len(body) // _BYTES_PER_WORK_UNIT + scanner.num_values
    value, text_length = await off_loop(size, partial(_parse, body, limits))
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value, size + text_length


async def parse_frame(text: str, limits: RequestLimits) -> Any:
    """Parses a WebSocket's text frame, within the same limits on nesting and values as a body."""

    def parse() -> Any:
        data, scanner = text.encode(), JsonScanner()
        # A frame of audio has too few brackets and commas to pass a limit, and measuring it costs most.
        if sum(map(data.count, b"[{,")) > min(limits.max_json_depth, limits.max_json_values):
            for start in range(0, len(data), _SCAN_SLICE_BYTES):
                scanner.feed(data[start : start + _SCAN_SLICE_BYTES])
                scanner.check(limits)
        try:
            return msgspec.json.decode(data)
        except ValueError:
            raise InvalidRequestError("the frame is not valid JSON") from None

    return parse() if len(text) < MAX_INLINE_FRAME_CHARS else await off_loop(len(text), parse)


def _parse(body: bytearray, limits: RequestLimits) -> tuple[Any, int]:
    """Returns the body's value, and the length of the text in it."""
    try:
        try:
            value = msgspec.json.decode(body) if body else {}
        except ValueError:
            if len(body) > _MAX_LENIENT_BYTES:
                raise
            value = json.loads(body.decode("utf-8-sig"))
        length = sum(
            len(name) + _text_length(item, _MEDIA_KEYS if name == "messages" else ())
            for name, item in (value.items() if isinstance(value, dict) else ())
            if name != "prompt_embeds"
        )
    except UnicodeDecodeError:
        raise InvalidRequestError("the body is not valid JSON, as its encoding is not UTF-8") from None
    except (ValueError, RecursionError):
        raise InvalidRequestError("the body is not valid JSON") from None
    limits.check("max_text_length", length, "the body has more than the limit of {} characters of text")
    return value, length


def _text_length(value: Any, media_keys: tuple[str, ...]) -> int:
    """Counts the characters of all keys and strings in a value, apart from those under `media_keys`."""
    if isinstance(value, dict):
        return sum(
            len(key) + _text_length(item, media_keys) for key, item in value.items() if key not in media_keys
        )
    if isinstance(value, list):
        return sum(_text_length(item, media_keys) for item in value if not isinstance(item, int))
    return len(value) if isinstance(value, str) else 0
