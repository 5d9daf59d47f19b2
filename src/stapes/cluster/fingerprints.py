"""Telling whether a recording is still the one that a stored row was made from."""

import hashlib
import os
from typing import NamedTuple

from stapes.audio.containers.source import CONTAINER_OPTIONS, open_content, open_file
from stapes.errors import StapesError

# Codec delay and padding make a stated length differ from the decoded one by less than this.
_LENGTH_TOLERANCE_SECONDS = 0.25


class Fingerprint(NamedTuple):
    """Identifies a recording by its content, so that one that was only copied or touched is not redone."""

    sha256: str
    stat: str  # While it stays the same, the file need not be read again.


def fingerprint_of(path: str, known: Fingerprint | None = None) -> Fingerprint | None:
    """Hash a file, unless its metadata still equals that of `known`. Returns None if it cannot be read."""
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


def has_other_length(path: str, seconds: float) -> bool:
    """Whether the recording is sure not to last `seconds`. It is decoded only if its header disagrees."""
    import av

    from stapes.audio.containers.length import stated_seconds
    from stapes.audio.containers.track import read_track
    from stapes.audio.convert import Gap

    try:
        with open_file(path) as file, open_content(file) as content:
            with av.open(
                content, "r", container_options=CONTAINER_OPTIONS, metadata_errors="replace"
            ) as media:
                if abs(stated_seconds(media) - seconds) <= _LENGTH_TOLERANCE_SECONDS:
                    return False
            content.seek(0)
            decoded = sum(
                piece.seconds if isinstance(piece, Gap) else piece.samples.shape[1] / piece.rate
                for piece in read_track(content, [])
            )
    except (StapesError, av.FFmpegError):
        return False
    return abs(decoded - seconds) > _LENGTH_TOLERANCE_SECONDS
