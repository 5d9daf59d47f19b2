"""The cache folder, and atomic writing of files."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from stapes.errors import StapesError, suggestion

PARTIAL_FILES = ".stapes-*.partial"


class FileState(NamedTuple):
    """Enough of a file's metadata to tell that it has changed.

    A copy can set back `modified`, but not `changed`. The repr is part of the weight cache's checksums, so
    the names must stay.
    """

    path: Path
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> Self:
        state = path.stat()
        return cls(path.resolve(), state.st_size, state.st_mtime_ns, state.st_ctime_ns)


def cache_folder() -> Path:
    """STAPES_CACHE, or else `stapes` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "stapes"
    return Path(os.environ.get("STAPES_CACHE") or default)


def data_folder() -> Path:
    """`stapes` in the user's data folder."""
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")) / "stapes"


def path_advice(path: str | Path) -> str:
    """Return the end of a message about a missing path, with its likeliest neighbour if there is one.

    It shows what a folder holds, so it is only for paths from the command line.
    """
    missing = Path(os.path.expanduser(path))
    with suppress(OSError, ValueError):
        return suggestion(missing.name, os.listdir(missing.parent)) or "; check the path"
    return "; check the path"


def require_path(path: str | Path) -> None:
    """Refuse a path of the command line that leads to nothing."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise StapesError(f"{path}: no such file or folder{path_advice(path)}") from None
    except (OSError, ValueError):  # Its reader will say what is wrong.
        pass


def check_writable(path: Path) -> None:
    """Raise now the error that `replacing` would raise after the work. This leaves no file behind."""
    with _as_write_error(path):
        target, _ = _resolve_target(path)
        folder = next(parent for parent in target.parents if os.path.lexists(parent))
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def replacing(
    path: Path, *, durable: bool = True, last_check: Callable[[], None] | None = None
) -> Iterator[IO[bytes]]:
    """Write a file atomically: whatever stops the process, the file is either as it was or complete.

    If `durable`, that holds after a power cut too. An old file keeps its mode and, where the system allows,
    its owner. A symbolic link is written through. `last_check` is called just before the rename, and may
    raise to prevent it.
    """
    with _as_write_error(path):
        target, old = _resolve_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
        mode = 0o666 if old is None else 0o600  # The old file may be private.
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if old is not None:
                    _copy_permissions(old, file.fileno())
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if last_check is not None:
                last_check()
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StapesError(f"{path}: the file cannot be written: {error.strerror}") from None


def _resolve_target(path: Path) -> tuple[Path, os.stat_result | None]:
    """The file that `path` leads to, and its state if it exists.

    A rename would replace a device or a read-only file as readily as any other, so those are refused here.
    """
    target = Path(os.path.realpath(path))
    try:
        old = path.stat()
    except FileNotFoundError:
        if path.is_symlink() and not target.parent.is_dir():  # Such as a disk that is not mounted.
            raise OSError(errno.ENOENT, f"it is a link into {target.parent}, which is missing") from None
        return target, None
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    return target, old


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
