"""Manifests: JSON Lines with `audio`, and optionally `text`, `prompt`, `language`, `duration` and `kind`."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stapes.errors import InvalidRequestError, StapesError
from stapes.utils.languages import language_code

# What data sets call their reference text, the likeliest first.
TEXT_KEYS = ("text", "transcript", "transcription", "sentence", "normalized_text", "raw_text")
_AUDIO_KEYS = ("audio", "audio_filepath", "audio_path", "file_name")
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "it is not UTF-8; save the file in that encoding"


@dataclass(frozen=True)
class Clip:
    """A recording with its reference text, from a manifest, a folder or a hub data set."""

    audio: Path
    text: str | None = None
    duration: float | None = None  # seconds, as its data set states them
    language: str = "en"
    kind: str | None = None
    prompt: str = ""
    content: bytes | None = field(default=None, repr=False)  # if `audio` is only its name
    id: str | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that a transcription request sends with it."""
        return {"language": self.language, "prompt": self.prompt or None}

    def read(self) -> bytes:
        try:
            return self.audio.read_bytes() if self.content is None else self.content
        except OSError as error:
            raise StapesError(f"{self.audio} cannot be read: {error.strerror}") from None


@dataclass(frozen=True)
class ManifestLine:
    """One object of a manifest. One with an `error` holds as much as could be read."""

    location: str  # the manifest and the line's number, for messages
    audio: Path | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # under their keys as written
    error: str | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """The columns that have a value, by their normalised keys."""
        return {normalise_key(key): value for key, value in self.columns.items() if value is not None}

    @property
    def id(self) -> str | None:
        fields = self.fields
        value = fields.get("id", fields.get("key"))
        if isinstance(value, float) and value.is_integer():  # One empty cell makes pandas write 7 as 7.0.
            value = int(value)
        return None if value is None else str(value)


def normalise_key(key: str) -> str:
    """Write a column's name as an option's: `Beam-Size` becomes `beam_size`."""
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def load_manifest(path: str | Path) -> list[Clip]:
    """Read a manifest for scoring.

    The first bad line raises, since a score over the other lines would not be that of the data set.
    """
    clips = []
    for line in read_manifest(Path(path)):
        try:
            clips.append(_to_clip(line))
        except ValueError as error:
            raise InvalidRequestError(f"{line.location}: {error}") from None
    return clips


def read_manifest(path: Path) -> list[ManifestLine]:
    """Read every line, good or bad. Audio paths are relative to the manifest.

    Objects may also span several lines, or stand in one JSON list.
    """
    return _read(path, _parse_objects)


def read_paths(path: Path) -> list[ManifestLine]:
    """Read a text file with one path per line, relative to that file."""

    def objects(text: str) -> Iterator[tuple[int, _JsonObject | str]]:
        for number, line in enumerate(text.split("\n"), 1):
            if name := line.strip().removeprefix('"').removesuffix('"'):
                yield number, _NOT_UTF8 if _UNDECODED_BYTE.search(name) else _JsonObject([("audio", name)])

    return _read(path, objects)


class _JsonObject(dict[str, Any]):
    """A JSON object that remembers its keys, so that a repeated one shows."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.written_keys = [key for key, _ in pairs]


def _parse_constant(name: str) -> str | None:
    """pandas writes NaN for an empty cell. An infinity stays text, as JSON has none."""
    return None if name == "NaN" else name


_DECODER = json.JSONDecoder(object_pairs_hook=_JsonObject, parse_constant=_parse_constant)


def read_text(path: Path) -> str:
    """Read a text file as editors and spreadsheets save it. Bytes that are not UTF-8 become surrogates."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise InvalidRequestError(f"{path}: it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{path}: {_NOT_UTF8}") from None


def _read(
    manifest: Path, objects: Callable[[str], Iterator[tuple[int, _JsonObject | str]]]
) -> list[ManifestLine]:
    text = read_text(manifest)
    return [
        _to_line(f"{manifest}, line {number}", found, manifest.parent)
        for number, found in objects(text.replace("\r\n", "\n").replace("\r", "\n"))
    ]


def _parse_objects(text: str) -> Iterator[tuple[int, _JsonObject | str]]:
    """Yield each object with the line on which it begins, or a message if something there is no object."""
    start, stop = _skip_separators(text, 0), len(text.rstrip())
    if text.startswith("[", start) and text.endswith("]", 0, stop):
        start, stop = start + 1, stop - 1
    number, counted, line_start, line = 1, 0, 0, ""
    while (start := _skip_separators(text, start)) < stop:
        number, counted = number + text.count("\n", counted, start), start
        if start >= line_start + len(line):
            line_start = text.rfind("\n", 0, start) + 1
            line = text[line_start : _end_of_line(text, start)]
        try:
            found, end = _decode(text, start, line, line_start)
        except (ValueError, RecursionError) as error:
            yield number, str(error)
            start = _end_of_bad_object(text, start, line)
        else:
            yield number, _NOT_UTF8 if _UNDECODED_BYTE.search(text, start, end) else found
            start = end


def _decode(text: str, start: int, line: str, line_start: int) -> tuple[_JsonObject, int]:
    """Decode the object at `start`, and return it with its end.

    Its line is tried alone first, because an error in the whole text takes time in proportion to all that
    comes before it.
    """
    if text[start] != "{":
        raise ValueError('it is not JSON; expected an object such as {"audio": "a.wav", "text": "Hello."}')
    try:
        found, end = _DECODER.raw_decode(line, start - line_start)
        return found, line_start + end
    except json.JSONDecodeError as error:
        message = f"it is not JSON at column {error.colno} ({error.msg}); give one object a line"
        if error.pos < len(line):
            raise ValueError(message) from None
    try:
        found, end = _DECODER.raw_decode(text, start)
        return found, end
    except json.JSONDecodeError as error:
        if line.strip() == "{":
            message = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        raise ValueError(message) from None


def _end_of_bad_object(text: str, start: int, line: str) -> int:
    """Where to resume parsing: at the end of the line, or of an object that spans indented lines."""
    end = _end_of_line(text, start)
    if line.strip() != "{":
        return end
    indent = re.escape(line[: line.index("{")])
    # Its own closing brace, or else the opening one of the next object.
    boundary = re.compile(rf"\n{indent}(?:\}}|(?=\{{))").search(text, end)
    return boundary.end() if boundary else end


def _end_of_line(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _skip_separators(text: str, start: int) -> int:
    gap = _SEPARATORS.match(text, start)
    return gap.end() if gap else start


def _to_line(location: str, found: _JsonObject | str, folder: Path) -> ManifestLine:
    if isinstance(found, str):
        return ManifestLine(location, error=found)
    columns, path = dict(found), None
    fields = ManifestLine(location, columns=columns).fields
    try:
        if len(set(map(normalise_key, found.written_keys))) < len(found.written_keys):
            raise ValueError("a key stands twice")
        if not (audio := (_text_field(fields, *_AUDIO_KEYS) or "").strip()):
            raise ValueError(f"it has no audio; its keys are {', '.join(columns) or 'none'}")
        if not _can_name_a_file(audio):
            raise ValueError(f"no file can have the name {audio!r} in this system's encoding")
        path = folder / os.path.expanduser(audio)
        if "\\" in audio and not os.path.exists(path):  # As written on Windows.
            path = folder / audio.replace("\\", "/")
        if _seconds_field(fields, "offset"):
            raise ValueError("it has an offset, but only whole files are read; cut the part out first")
    except ValueError as error:
        return ManifestLine(location, path, columns, str(error))
    return ManifestLine(location, path, columns)


def _can_name_a_file(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _to_clip(line: ManifestLine) -> Clip:
    if line.error or line.audio is None:
        raise ValueError(line.error)
    fields = line.fields
    language = (_text_field(fields, "language") or "").strip()
    return Clip(
        line.audio,
        _text_field(fields, *TEXT_KEYS),
        _seconds_field(fields, "duration"),
        "en" if language.lower() in ("", "auto") else language_code(language),
        _text_field(fields, "kind"),
        _text_field(fields, "prompt") or "",
        id=line.id,
    )


def _text_field(fields: dict[str, Any], *keys: str) -> str | None:
    key = next((key for key in keys if key in fields), None)
    if key and not isinstance(fields[key], str):
        raise ValueError(f"{key} must be text in quotes")
    return fields[key] if key else None


def _seconds_field(fields: dict[str, Any], key: str) -> float | None:
    value = fields.get(key, "")
    try:
        return None if value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key} must be a number of seconds, not {value!r}") from None
