"""The recordings of a batch job, each with its options."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stapes.audio.listing import is_named_like_media, list_sources
from stapes.bench.clips import Clip
from stapes.bench.manifest import load_manifest, load_paths
from stapes.errors import StapesError
from stapes.models.files import full_name
from stapes.settings import EngineSettings

log = logging.getLogger(__name__)

# So that a few long recordings are spread over the workers too.
_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Task:
    path: str  # absolute
    id: str | None  # the manifest's own
    options: dict[str, Any]
    word_times: bool
    settings: str  # a digest of all that decides its row

    @property
    def name(self) -> str:
        return os.fsencode(self.path).decode(errors="backslashreplace")


def list_tasks(
    source: str, settings: EngineSettings, options: dict[str, Any], word_times: bool
) -> list[Task]:
    """From a folder, a list of paths or a manifest, whose own language and prompt win over `options`."""
    model = [
        full_name(settings.model),
        settings.revision,
        settings.dtype,
        settings.quantization,
        settings.fold,
    ]
    tasks: dict[str, Task] = {}
    listed = _clips(source)
    for clip in listed:
        own: dict[str, Any] = {"language": clip.language, "languages": None} if clip.language else {}
        own |= {"prompt": clip.prompt} if clip.prompt else {}
        merged = {name: value for name, value in (options | own).items() if value is not None}
        digest = hashlib.sha256(json.dumps([model, merged, word_times], sort_keys=True).encode()).hexdigest()
        task = Task(os.path.abspath(clip.audio), clip.id, merged, word_times, digest[:12])
        if tasks.setdefault(task.name, task) != task:
            raise StapesError(f"{source} lists {clip.audio} twice, with different ids, languages or prompts")
    if not tasks:
        raise StapesError(f"{source} lists no recordings")
    if len(tasks) < len(listed):
        log.warning("%d lines repeat a recording, which gets one row", len(listed) - len(tasks))
    return list(tasks.values())


def _clips(source: str) -> list[Clip]:
    path = Path(source)
    if path.is_dir() or is_named_like_media(source):
        listing = list_sources([source])
        for complaint in listing.complaints:
            raise StapesError(complaint)
        if listing.passed_over:
            log.warning("%s", listing.describe_passed_over())
        return [Clip(Path(each.path), language="") for each in listing.sources]
    if path.suffix.lower() in (".txt", ".lst", ".list"):
        return load_paths(path, usual_language="")
    return load_manifest(path, usual_language="")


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
