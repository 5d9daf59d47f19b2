"""The forms in which a Python program may give a recording."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, BinaryIO

from numpy.typing import NDArray

from stapes.audio.decode import decode, from_array
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import InvalidRequestError, StapesError
from stapes.speech.options import TranscriptionOptions

AudioInput = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any] | tuple[NDArray[Any], int]


def is_whole_recording(audio: object) -> bool:
    """Tell an `AudioInput` from an iterable of chunks. Files and arrays are iterable too."""
    is_file_or_array = hasattr(audio, "read") or hasattr(audio, "ndim")
    return is_file_or_array or isinstance(audio, str | os.PathLike | bytes | tuple)


@contextmanager
def naming_errors(source: object) -> Iterator[None]:
    """Begin an error about a file with its path."""
    try:
        yield
    except StapesError as error:
        if isinstance(source, str | os.PathLike):
            error.args = (f"{os.fspath(source)}: {error}",)
        raise


def open_recording(source: Any, options: TranscriptionOptions) -> Recording:
    """Decode any `AudioInput`, with the track and the channels that the options ask for."""
    if isinstance(source, Recording):
        return source
    separate = options.channels == "separate"
    if hasattr(source, "__array__") and getattr(source, "ndim", 1) > 0:
        source = (source, SAMPLE_RATE)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real):
        if options.audio_track not in (None, 1):
            raise InvalidRequestError("an array has only one audio track", param="audio_track")
        return from_array(*source, separate=separate)
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read"):
        return decode(source, separate=separate, track=options.track)
    raise InvalidRequestError(
        f"audio must be a path, bytes, a binary file, an array, (array, rate) or a list of those, "
        f"not {type(source).__name__}",
        param="file",
    )
