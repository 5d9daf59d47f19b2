"""Where Stapes keeps files of its own, and how it writes them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Self

from stapes.errors import StapesError

PARTIAL_FILES = ".stapes-*.partial"


class FileState(NamedTuple):
    """Enough to tell that a file has changed. A copy can set back the time of modification, but no other."""

    path: Path
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> Self:
        state = path.stat()
        return cls(path.resolve(), state.st_size, state.st_mtime_ns, state.st_ctime_ns)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "stapes"
    return Path(os.environ.get("STAPES_CACHE") or default)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """The file is as it was or complete, whatever stops the command. If `durable`, a power cut too."""
    partial = path.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StapesError(f"{path}: the file cannot be written: {error.strerror}") from None
