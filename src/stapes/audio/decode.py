"""Decoding files and arrays into recordings, in the calling process."""

import tempfile
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stapes.audio.containers.selection import MAIN_TRACK, TrackChoice
from stapes.audio.containers.source import Source, open_content
from stapes.audio.containers.track import read_track
from stapes.audio.convert import BLOCK_SAMPLES, Gap, PcmBlock, write_samples
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.audio.vad import detect_speech
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError


def decode(
    source: Source,
    *,
    limits: RequestLimits | None = None,
    separate: bool = False,
    track: TrackChoice = MAIN_TRACK,
) -> Recording:
    """Decode an audio or video file. A string is always a local path, never an address."""
    warnings: list[str] = []
    with open_content(source) as content:
        recording = _to_recording(read_track(content, warnings, track, limits, separate), limits, separate)
    recording.warnings = warnings
    return recording


def from_array(samples: ArrayLike, rate: int = SAMPLE_RATE, *, separate: bool = False) -> Recording:
    """Convert float or integer PCM. Of two axes, the shorter one is the channels."""
    if isinstance(rate, bool) or not isinstance(rate, Real) or rate % 1 != 0:
        raise InvalidRequestError(f"the sample rate must be a whole number, not {rate!r}", param="file")
    pcm = _as_pcm(samples)
    starts = range(0, pcm.shape[1], BLOCK_SAMPLES)
    blocks = (PcmBlock(pcm[:, start : start + BLOCK_SAMPLES], int(rate)) for start in starts)
    return _to_recording(blocks, None, separate)


def _as_pcm(samples: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequestError(f"the samples do not form an array: {reason}", param="file") from error
    if array.dtype.kind not in "fiu":
        raise InvalidRequestError(f"samples must be floats or integers, not {array.dtype}", param="file")
    if array.ndim not in (1, 2):
        raise InvalidRequestError(f"samples must have one or two axes, not {array.ndim}", param="file")
    if not array.size:
        raise InvalidRequestError("the audio is empty: it has no samples", param="file")
    if array.dtype == np.int64:
        # A list of Python integers arrives as int64, at whose scale 16-bit speech would be silence.
        for narrow in (np.iinfo(np.int16), np.iinfo(np.int32)):
            if narrow.min <= array.min() and array.max() <= narrow.max:
                array = array.astype(narrow.dtype)
                break
    array = np.atleast_2d(array)
    return array.T if array.shape[0] > array.shape[1] else array


def _to_recording(
    pieces: Iterable[PcmBlock | Gap], limits: RequestLimits | None, separate: bool
) -> Recording:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the recording owns it)
    try:
        channels, omissions = write_samples(pieces, file, limits, separate=separate)
        return Recording(file, detect_speech(file, channels), omissions=omissions)
    except BaseException:
        file.raw.close()  # Without a flush, which on a full disk would raise again.
        raise
