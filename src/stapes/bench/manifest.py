"""Manifests: JSON Lines with `audio`, and optionally `text`, `prompt`, `language`, `duration` and `kind`."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stapes.bench.clips import TEXT_KEYS, Clip
from stapes.errors import InvalidRequestError
from stapes.languages import language_code

_AUDIO_KEYS = ("audio", "audio_filepath", "audio_path", "file_name")
_GAP = re.compile(r"[\s,\ufeff]*")


def load_manifest(path: str | Path, usual_language: str = "en") -> list[Clip]:
    """Paths are relative to the manifest. Objects may also span lines, or stand in one list."""
    return _load(Path(path), _rows, usual_language)


def load_paths(path: Path, usual_language: str) -> list[Clip]:
    """A path on each line, relative to the list."""

    def rows(text: str) -> Iterator[tuple[int, Any]]:
        names = (line.strip().removeprefix('"').removesuffix('"') for line in text.split("\n"))
        return ((number, (("audio", name),)) for number, name in enumerate(names, 1) if name)

    return _load(path, rows, usual_language)


def _load(
    manifest: Path, rows: Callable[[str], Iterator[tuple[int, Any]]], usual_language: str
) -> list[Clip]:
    line = 0
    try:
        data = manifest.read_bytes()
        text = data.decode(json.detect_encoding(data))
        clips = []
        for line, row in rows(text.replace("\r\n", "\n").replace("\r", "\n")):  # noqa: B007
            clips.append(_clip(row, manifest.parent, usual_language))
        return clips
    except OSError as error:
        complaint = f"it cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        complaint = f"line {len(data[: error.start + 1].splitlines())} is not UTF-8; save it in that encoding"
    except json.JSONDecodeError as error:
        complaint = (
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}); give one object a line"
        )
    except (ValueError, RecursionError) as error:
        complaint = f"line {line}: {error}"
    raise InvalidRequestError(f"{manifest}: {complaint}")


def _rows(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)  # Pairs, so that a repeated key shows.
    start, stop = _skip_gap(text, 0), len(text.rstrip())
    if text.startswith("[", start) and text.endswith("]", 0, stop):
        start, stop = start + 1, stop - 1
    line, counted = 1, 0
    while (start := _skip_gap(text, start)) < stop:
        line, counted = line + text.count("\n", counted, start), start
        row, start = decoder.raw_decode(text, start)
        yield line, row


def _skip_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _clip(pairs: Any, folder: Path, usual_language: str) -> Clip:
    if not isinstance(pairs, tuple):
        raise ValueError('expected an object such as {"audio": "a.wav", "text": "Hello."}')
    row = {key.strip().lower(): value for key, value in pairs}
    if len(row) < len(pairs):
        raise ValueError("a key stands twice")

    def text_of(*keys: str) -> str | None:
        key = next((key for key in keys if row.get(key) is not None), None)
        if key and not isinstance(row[key], str):
            raise ValueError(f"{key} must be text in quotes")
        return row[key] if key else None

    if not (audio := (text_of(*_AUDIO_KEYS) or "").strip()):
        raise ValueError(f"it has no audio; its keys are {', '.join(row) or 'none'}")
    path = folder / Path(audio).expanduser()
    if "\\" in audio and not path.exists():  # As written on Windows.
        path = folder / audio.replace("\\", "/")
    if row.get("offset") not in (None, "", "0", 0):
        raise ValueError("it has an offset, but only whole files are read; cut the part out first")
    language = (text_of("language") or "").strip()
    return Clip(
        path,
        text_of(*TEXT_KEYS),
        _seconds(row.get("duration")),
        usual_language if language.lower() in ("", "auto") else language_code(language),
        text_of("kind"),
        text_of("prompt") or "",
        id=next((str(row[key]) for key in ("id", "key") if row.get(key) is not None), None),
    )


def _seconds(value: Any) -> float | None:
    try:
        return None if value in (None, "") else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"duration must be a number of seconds, not {value!r}") from None
