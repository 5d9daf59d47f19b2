"""Telling whether a recording is still the one that a stored row was made from."""

import hashlib
import os
from typing import NamedTuple

from stapes.audio.source import open_file
from stapes.errors import StapesError


class Fingerprint(NamedTuple):
    """The content decides, so a recording that was only copied or touched is not done again."""

    sha256: str
    stat: str  # While it stays the same, the file need not be read again.


def fingerprint_of(path: str, known: Fingerprint | None = None) -> Fingerprint | None:
    """None if the file cannot be read. It is not read if it has not been touched since `known` was taken."""
    try:
        with open_file(path) as file:
            state = os.fstat(file.fileno())
            # A copy can set back the time of modification, but not that of the last change.
            stat = f"{state.st_size}:{state.st_mtime_ns}:{state.st_ctime_ns}:{state.st_ino}"
            if known is not None and known.stat == stat:
                return known
            return Fingerprint(hashlib.file_digest(file, "sha256").hexdigest(), stat)  # type: ignore[call-overload]
    except (StapesError, OSError):
        return None
