"""The weight cache's folders on disk, and eviction to keep them within the size limit.

There is no lock, so no start ever waits for another. Any file may be deleted at any time: an engine keeps
those that it has mapped, and quantises again those that it does not find. Files are replaced, never
rewritten.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stapes.config.engine import parse_size
from stapes.errors import StartupError
from stapes.utils.files import PARTIAL_FILES, FileState, cache_folder

SIZE_VARIABLE = "STAPES_CACHE_WEIGHTS_SIZE"
# Holds the largest supported model, Qwen2-Audio-7B at about 8 GB, beside several of Whisper's.
_DEFAULT_SIZE = "16G"
# Anything younger may belong to a running start, or to a container that shares the folder but not the models.
_LEFTOVER_SECONDS = 24 * 3600
_DIGEST_CHARACTERS = 24
_FOLDER_NAME = re.compile(f"[0-9a-f]{{{_DIGEST_CHARACTERS}}}")


class LayerFolder:
    """The layers of one checkpoint in one variant. The folder's modification time is that of its last use."""

    def __init__(self, source: Path, variant: str) -> None:
        self.path = _root() / digest(f"{source!r} {variant}")
        self.max_bytes = _max_bytes()
        self._source = source
        self._started_ns = time.time_ns()
        self._idle_bytes: dict[Path, int] = {}  # So that each write need not list the whole cache.

    def mark_used(self) -> None:
        with suppress(OSError):  # It is not there yet, or is read-only.
            os.utime(self.path)

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)  # A checkpoint may be private.
        self.path.mkdir(exist_ok=True)
        with suppress(OSError):  # It is there already, or this file system has no links.
            (self.path / "source").symlink_to(self._source)
        for folder in _folders():
            with suppress(OSError):
                _delete_leftovers(folder)

    def trim(self) -> bool:
        """Bring the cache within its size, and say whether all of this folder's layers could stay.

        The folders that were used least recently go first. Those that another start is using are spared, or
        the ranks of a large model would delete each other's. This folder's newest layers go last.
        """
        excess = -self.max_bytes
        idle = []
        for folder, used_ns in _folders().items():
            if folder == self.path or used_ns > self._started_ns:
                excess += _bytes_in(folder)
                continue
            if folder not in self._idle_bytes:
                self._idle_bytes[folder] = _bytes_in(folder)
            excess += self._idle_bytes[folder]
            idle.append((used_ns, folder))
        for _, folder in sorted(idle):
            if excess <= 0:
                break
            shutil.rmtree(folder, ignore_errors=True)
            excess -= self._idle_bytes.pop(folder) - _bytes_in(folder)
        if excess <= 0:
            return True
        layers = _files_in(self.path)
        for name in sorted(layers, key=lambda name: layers[name].st_mtime_ns, reverse=True):
            if excess <= 0:
                break
            with suppress(OSError):
                os.unlink(name)
                excess -= layers[name].st_size
        return False


def discard_cached_weights(sources: Sequence[FileState]) -> None:
    """Delete every cached layer of the checkpoint that has these files."""
    for folder in _folders():
        with suppress(OSError):
            if (folder / "source").readlink() == sources[0].path:
                shutil.rmtree(folder)


def digest(text: str) -> str:
    """A short hash of `text`, for use as a file or folder name."""
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _root() -> Path:
    return cache_folder() / "weights"


def _max_bytes() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip() or _DEFAULT_SIZE
    try:
        return parse_size(text)
    except ValueError:
        raise StartupError(f"{SIZE_VARIABLE} must be a size such as 500M or 16G, not {text!r}") from None


def _folders() -> dict[Path, int]:
    """The cache's own folders, each with the time of its last use. Nothing else there is ever touched."""
    found = {}
    with suppress(OSError), os.scandir(_root()) as entries:
        for entry in entries:
            with suppress(OSError):
                if _FOLDER_NAME.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                    found[Path(entry.path)] = entry.stat().st_mtime_ns
    return found


def _files_in(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    found[entry.path] = entry.stat()
    return found


def _bytes_in(folder: Path) -> int:
    return sum(state.st_size for state in _files_in(folder).values())


def _delete_leftovers(folder: Path) -> None:
    """Delete the layers of a checkpoint that is gone, and files whose writing was cut off."""
    cutoff, link, before = time.time() - _LEFTOVER_SECONDS, folder / "source", folder.stat()
    if link.is_symlink() and not link.exists() and before.st_mtime < cutoff:
        shutil.rmtree(folder)
    for partial in folder.glob(PARTIAL_FILES):
        if partial.stat().st_mtime < cutoff:
            partial.unlink()
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))  # This must not count as a use.
