"""The recordings of a batch job, each with its options."""

import difflib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stapes.audio.listing import is_named_like_media, list_sources
from stapes.audio.manifest import ManifestLine, normalise_key, read_manifest, read_paths
from stapes.config.engine import DEFAULT_SPEAKER_MODEL, EngineSettings
from stapes.errors import InvalidRequestError, StapesError
from stapes.models.names import full_name
from stapes.speech.options import OPTION_NAMES, SPEAKER_COUNT_FIELDS, make_options
from stapes.utils.languages import language_tag

log = logging.getLogger(__name__)

# A group ends once its files have this size, so that a few long recordings are spread over the workers too.
_MAX_GROUP_BYTES = 32 << 20
_LINE_OPTIONS = (*OPTION_NAMES, "speakers", "word_times")
_TEXT_OPTIONS = (
    "task",
    "language",
    "languages",
    "prompt",
    "hotwords",
    "replacements",
    "speaker_names",
    "channels",
)
# How close a column's name must be to an option's for a warning. Any lower, and common columns such as
# `sample` or `source` would be taken for misspellings.
_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class Task:
    """One recording to transcribe, or one bad line of a manifest."""

    path: str | None  # absolute; only a line with an error may lack it
    id: str | None  # the manifest's own
    options: dict[str, Any] = field(default_factory=dict)
    word_times: bool = False
    settings: str | None = None  # a digest of everything but the recording that decides its row
    job_settings: str | None = None  # the same without its line's own options
    # The digest that format 1 stored as `settings`. Of a line's options, it covers only language and prompt.
    format_1_settings: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # its line's, to be copied to its row
    location: str = ""  # its manifest and line
    error: str | None = None  # why its line cannot be done

    @property
    def name(self) -> str | None:
        """The path as it is stored in a row, with undecodable bytes escaped."""
        return self.path and os.fsencode(self.path).decode(errors="backslashreplace")


def list_tasks(
    source: str, settings: EngineSettings, options: dict[str, Any], word_times: bool
) -> list[Task]:
    """List the tasks of a folder, a list of paths or a manifest. A line's options override `options`."""
    model = [
        full_name(settings.model),
        settings.revision,
        settings.dtype,
        settings.quantization,
        settings.fold,
    ]
    if settings.load_format == "dummy":  # Its nonsense must never count as done.
        model.append("dummy")
    if settings.spk_model != DEFAULT_SPEAKER_MODEL:
        model.append(settings.spk_model)
    flags = {name: value for name, value in options.items() if value is not None}
    job = Task(None, None, flags, word_times, job_settings=_digest(model, flags, word_times))
    lines = _read_source(source)
    tasks: dict[str, Task] = {}
    for line in lines:
        task = _make_task(line, job, model)
        identity = [task.path, task.id, task.settings, task.columns, task.location if task.error else None]
        tasks.setdefault(json.dumps(identity, sort_keys=True), task)
    if not tasks:
        raise StapesError(f"{source} lists no recordings")
    if not any(task.format_1_settings for task in tasks.values()):  # Most likely it is no manifest.
        first = next(iter(tasks.values()))
        raise StapesError(f"{first.location}: {first.error}. No line of it can be used")
    if len(tasks) < len(lines):
        log.warning("%d lines repeat an earlier one, and get no row of their own", len(lines) - len(tasks))
    _warn_of_misspelt_options(lines)
    return list(tasks.values())


def _read_source(source: str) -> list[ManifestLine]:
    path = Path(source)
    if path.is_dir() or is_named_like_media(source):
        listing = list_sources([source])
        if listing.errors:
            raise StapesError(listing.errors[0])
        if listing.skipped:
            log.warning("%s", listing.describe_skipped())
        return [ManifestLine("", Path(each.path)) for each in listing.sources]
    if path.suffix.lower() in (".txt", ".lst", ".list"):
        return read_paths(path)
    return read_manifest(path)


def _make_task(line: ManifestLine, job: Task, model: list[str | None]) -> Task:
    columns = {
        key.strip(): value for key, value in line.columns.items() if normalise_key(key) not in ("audio", "id")
    }
    path = None if line.audio is None else os.path.abspath(line.audio)
    id = None if line.id is None else line.id.encode(errors="backslashreplace").decode()
    task = Task(path, id, columns=columns, location=line.location, error=line.error)
    if line.error:
        return task
    line_options = _line_options(line)
    word_times = line_options.pop("word_times", job.word_times)
    options = _merge_options(job.options, line_options)
    format_1_options = _merge_options(
        job.options, {name: line_options[name] for name in ("language", "prompt") if name in line_options}
    )
    task = replace(
        task, options=format_1_options, format_1_settings=_digest(model, format_1_options, job.word_times)
    )
    try:
        if not isinstance(word_times, bool):
            raise InvalidRequestError(f"word_times must be true or false, not {word_times!r}")
        # An option that only spells out a default must not make a finished row look outdated.
        if line_options and make_options(**options) == make_options(**format_1_options):
            options = format_1_options
    except InvalidRequestError as error:
        return replace(task, word_times=job.word_times, error=str(error))
    return replace(
        task,
        options=options,
        word_times=word_times,
        settings=_digest(model, options, word_times),
        job_settings=job.job_settings,
    )


def _line_options(line: ManifestLine) -> dict[str, Any]:
    line_options = {}
    for name, value in line.fields.items():
        if name not in _LINE_OPTIONS or value in ("", []):
            continue
        if name not in _TEXT_OPTIONS:
            value = _parse_cell(value)
        if not _describes_recording(name, value):
            line_options["spk" if name == "speakers" else name] = value
    if isinstance(language := line_options.get("language"), str):
        line_options["language"] = language_tag(language)
        if not line_options["language"]:
            del line_options["language"]
    if isinstance(task := line_options.get("task"), str):
        line_options["task"] = task.strip().lower()
    return line_options


def _parse_cell(value: Any) -> Any:
    """Undo what spreadsheets do to values: "5" or 5.0 for 5, and "TRUE" for true."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _describes_recording(name: str, value: Any) -> bool:
    """Whether a column with an option's name is no option.

    Data sets use these names for the number of channels, and for who or how many speak.
    """
    if name == "channels":
        return isinstance(_parse_cell(value), int) or str(value).lower() in ("mono", "stereo")
    return name in ("spk", "speakers") and not isinstance(value, bool)


def _merge_options(flags: dict[str, Any], line_options: dict[str, Any]) -> dict[str, Any]:
    """Override the flags with a line's options, and drop the flags that conflict with those."""
    displaced: set[str] = set()
    is_detected = str(line_options.get("language")).lower() == "auto"
    if is_detected:
        line_options = {name: value for name, value in line_options.items() if name != "language"}
    if is_detected or "languages" in line_options:
        displaced.add("language")
    if "language" in line_options:
        displaced.add("languages")
    if line_options.get("vad_filter") is False:
        displaced |= {name for name in flags if name.startswith("vad_")}
    if line_options.get("spk") is False or line_options.get("channels") == "separate":
        displaced |= {"spk", *SPEAKER_COUNT_FIELDS}
    if line_options.get("spk") is False and line_options.get("channels", flags.get("channels")) != "separate":
        displaced.add("speaker_names")
    if line_options.keys() & SPEAKER_COUNT_FIELDS:
        displaced |= {*SPEAKER_COUNT_FIELDS}
    return {name: value for name, value in flags.items() if name not in displaced} | line_options


def _digest(model: list[str | None], options: dict[str, Any], word_times: bool) -> str:
    return hashlib.sha256(json.dumps([model, options, word_times], sort_keys=True).encode()).hexdigest()[:12]


def _warn_of_misspelt_options(lines: list[ManifestLine]) -> None:
    """A misspelt option would otherwise be copied to the output in silence."""
    names = dict.fromkeys(normalise_key(key) for line in lines for key in line.columns)
    for name in names:
        if name in _LINE_OPTIONS or name in ("speaker", "speaker_name"):
            continue
        for close in difflib.get_close_matches(name, _LINE_OPTIONS, 1, _MIN_SIMILARITY):
            log.warning("%r is no option, so it is only copied to the output; did you mean %s?", name, close)


def group_tasks(tasks: list[Task], max_tasks: int) -> Iterator[list[Task]]:
    """Split the tasks into the groups that Ray hands to the workers."""
    group: list[Task] = []
    size = 0
    for task in tasks:
        group.append(task)
        with suppress(OSError, ValueError):  # Its row will say so.
            size += os.path.getsize(task.path or "")
        if len(group) == max_tasks or size >= _MAX_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
