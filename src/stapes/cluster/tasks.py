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
from stapes.audio.manifest import Line, read_manifest, read_paths, usual_key
from stapes.config.engine import EngineSettings
from stapes.errors import InvalidRequestError, StapesError
from stapes.models.names import full_name
from stapes.speech.options import OPTION_NAMES, make_options
from stapes.utils.languages import language_code

log = logging.getLogger(__name__)

# So that a few long recordings are spread over the workers too.
_GROUP_BYTES = 32 << 20
_LINE_OPTIONS = (*OPTION_NAMES, "speakers", "word_times")
_TEXT_OPTIONS = ("task", "language", "languages", "prompt", "hotwords", "channels")
_CLOSE_SPELLING = 0.8  # Lower, and common columns such as `sample` or `source` would resemble an option.


@dataclass(frozen=True)
class Task:
    path: str | None  # absolute; only a line with a fault may lack it
    id: str | None  # the manifest's own
    options: dict[str, Any] = field(default_factory=dict)
    word_times: bool = False
    settings: str | None = None  # a digest of all that decides its row, but for the recording
    job_settings: str | None = None  # the same without its line's own options
    # What format 1 has as `settings`, which of a line's options took in only the language and the prompt.
    format_1_settings: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # its line's, to be copied to its row
    place: str = ""  # its manifest and line
    fault: str | None = None  # why its line cannot be done

    @property
    def name(self) -> str | None:
        return self.path and os.fsencode(self.path).decode(errors="backslashreplace")


def list_tasks(
    source: str, settings: EngineSettings, options: dict[str, Any], word_times: bool
) -> list[Task]:
    """From a folder, a list of paths or a manifest, whose lines' own options win over `options`."""
    model = [
        full_name(settings.model),
        settings.revision,
        settings.dtype,
        settings.quantization,
        settings.fold,
    ]
    if settings.load_format == "dummy":  # Its nonsense must never count as done.
        model.append("dummy")
    flags = {name: value for name, value in options.items() if value is not None}
    job = Task(None, None, flags, word_times, job_settings=_digest(model, flags, word_times))
    lines = _lines(source)
    tasks: dict[str, Task] = {}
    for line in lines:
        task = _task(line, job, model)
        told = [task.path, task.id, task.settings, task.columns, task.fault and task.place]
        tasks.setdefault(json.dumps(told, sort_keys=True), task)
    if not tasks:
        raise StapesError(f"{source} lists no recordings")
    if not any(task.format_1_settings for task in tasks.values()):  # Most likely it is no manifest.
        first = next(iter(tasks.values()))
        raise StapesError(f"{first.place}: {first.fault}. No line of it can be used")
    if len(tasks) < len(lines):
        log.warning("%d lines repeat an earlier one, and get no row of their own", len(lines) - len(tasks))
    _report_columns(lines)
    return list(tasks.values())


def _lines(source: str) -> list[Line]:
    path = Path(source)
    if path.is_dir() or is_named_like_media(source):
        listing = list_sources([source])
        for complaint in listing.complaints:
            raise StapesError(complaint)
        if listing.passed_over:
            log.warning("%s", listing.describe_passed_over())
        return [Line("", Path(each.path)) for each in listing.sources]
    if path.suffix.lower() in (".txt", ".lst", ".list"):
        return read_paths(path)
    return read_manifest(path)


def _task(line: Line, job: Task, model: list[str | None]) -> Task:
    columns = {
        key.strip(): value for key, value in line.columns.items() if usual_key(key) not in ("audio", "id")
    }
    path = None if line.audio is None else os.path.abspath(line.audio)
    id = line.id and line.id.encode(errors="backslashreplace").decode()
    task = Task(path, id, columns=columns, place=line.place, fault=line.fault)
    if line.fault:
        return task
    own = _own_options(line)
    word_times = own.pop("word_times", job.word_times)
    options = _merged(job.options, own)
    plain = _merged(job.options, {name: own[name] for name in ("language", "prompt") if name in own})
    task = replace(task, options=plain, format_1_settings=_digest(model, plain, job.word_times))
    try:
        if not isinstance(word_times, bool):
            raise InvalidRequestError(f"word_times must be true or false, not {word_times!r}")
        # An option that only spells out a default must not make a finished row look outdated.
        if own and make_options(**options) == make_options(**plain):
            options = plain
    except InvalidRequestError as error:
        return replace(task, word_times=job.word_times, fault=str(error))
    return replace(
        task,
        options=options,
        word_times=word_times,
        settings=_digest(model, options, word_times),
        job_settings=job.job_settings,
    )


def _own_options(line: Line) -> dict[str, Any]:
    own = {}
    for name, value in line.fields.items():
        if name not in _LINE_OPTIONS or value in ("", []):
            continue
        if name not in _TEXT_OPTIONS:
            value = _cell_value(value)
        if not _describes_recording(name, value):
            own["spk" if name == "speakers" else name] = value
    if isinstance(language := own.get("language"), str):
        own["language"] = language_code(language)
        if not own["language"]:
            del own["language"]
    if isinstance(task := own.get("task"), str):
        own["task"] = task.strip().lower()
    return own


def _cell_value(value: Any) -> Any:
    """What a table has been through may hold "5" or 5.0 for 5, and "TRUE" for true."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _describes_recording(name: str, value: Any) -> bool:
    """Data sets give these names to the number of channels, and to who or how many speak."""
    if name == "channels":
        return isinstance(_cell_value(value), int) or str(value).lower() in ("mono", "stereo")
    return name in ("spk", "speakers") and not isinstance(value, bool)


def _merged(flags: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A line's option also displaces the flags that cannot stand beside it."""
    displaced: set[str] = set()
    is_detected = str(own.get("language")).lower() == "auto"
    if is_detected:
        own = {name: value for name, value in own.items() if name != "language"}
    if is_detected or "languages" in own:
        displaced.add("language")
    if "language" in own:
        displaced.add("languages")
    if own.get("vad_filter") is False:
        displaced |= {name for name in flags if name.startswith("vad_")}
    if own.get("spk") is False or own.get("channels") == "separate":
        displaced |= {"spk", "num_speakers"}
    return {name: value for name, value in flags.items() if name not in displaced} | own


def _digest(model: list[str | None], options: dict[str, Any], word_times: bool) -> str:
    return hashlib.sha256(json.dumps([model, options, word_times], sort_keys=True).encode()).hexdigest()[:12]


def _report_columns(lines: list[Line]) -> None:
    """A misspelt option would otherwise pass for a column without a word."""
    names = dict.fromkeys(usual_key(key) for line in lines for key in line.columns)
    for name in names:
        if name in _LINE_OPTIONS or name == "speaker":
            continue
        for close in difflib.get_close_matches(name, _LINE_OPTIONS, 1, _CLOSE_SPELLING):
            log.warning("%r is no option, so it is only copied to the output; did you mean %s?", name, close)


def in_groups(tasks: list[Task], most: int) -> Iterator[list[Task]]:
    group: list[Task] = []
    size = 0
    for task in tasks:
        group.append(task)
        with suppress(OSError, ValueError):  # Its row will say so.
            size += os.path.getsize(task.path or "")
        if len(group) == most or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
