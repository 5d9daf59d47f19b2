"""The recordings of a batch job, each with its options."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stapes.audio.listing import list_sources
from stapes.bench.manifest import load_manifest
from stapes.errors import StapesError
from stapes.settings import EngineSettings

log = logging.getLogger(__name__)

# So that a few long recordings are spread over the workers too.
_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Task:
    path: str  # absolute
    options: dict[str, Any]
    word_times: bool
    settings: str  # a digest of all that decides its row

    @property
    def name(self) -> str:
        return os.fsencode(self.path).decode(errors="backslashreplace")


def list_tasks(
    source: str, settings: EngineSettings, options: dict[str, Any], word_times: bool
) -> list[Task]:
    """From a folder or a manifest, whose own language and prompt win over `options`."""
    model = [settings.model, settings.revision, settings.dtype, settings.quantization, settings.fold]
    tasks: dict[str, Task] = {}
    listed = _in_folder(source) if os.path.isdir(source) else _in_manifest(source)
    for path, own in listed:
        merged = {name: value for name, value in (options | own).items() if value is not None}
        digest = hashlib.sha256(json.dumps([model, merged, word_times], sort_keys=True).encode()).hexdigest()
        task = Task(os.path.abspath(path), merged, word_times, digest[:12])
        if tasks.setdefault(task.name, task).settings != task.settings:
            raise StapesError(f"{source} lists {path} twice, with different languages or prompts")
    if not tasks:
        raise StapesError(f"{source} lists no recordings")
    if len(tasks) < len(listed):
        log.warning("%d lines repeat a recording, which gets one row", len(listed) - len(tasks))
    return list(tasks.values())


def _in_folder(folder: str) -> list[tuple[str, dict[str, Any]]]:
    listing = list_sources([folder])
    for complaint in listing.complaints:
        raise StapesError(complaint)
    if listing.passed_over:
        log.warning("%s", listing.describe_passed_over())
    return [(source.path, {}) for source in listing.sources]


def _in_manifest(path: str) -> list[tuple[str, dict[str, Any]]]:
    found: list[tuple[str, dict[str, Any]]] = []
    for clip in load_manifest(path, usual_language=""):
        own: dict[str, Any] = {"language": clip.language, "languages": None} if clip.language else {}
        found.append((str(clip.audio), own | ({"prompt": clip.prompt} if clip.prompt else {})))
    return found


def in_groups(tasks: list[Task], most: int) -> Iterator[list[Task]]:
    group: list[Task] = []
    size = 0
    for task in tasks:
        group.append(task)
        with suppress(OSError, ValueError):  # Its row will say so.
            size += os.path.getsize(task.path)
        if len(group) == most or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
