"""Speech detection, as `faster_whisper.vad` offers it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import pairwise
from typing import Any

from numpy.typing import NDArray

from stapes.audio.chunking import AudioChunk, cut_at_pauses, speech_runs
from stapes.audio.decode import from_array
from stapes.audio.recording import SAMPLE_RATE
from stapes.errors import InvalidRequestError, shown
from stapes.faster_whisper.audio import check_sampling_rate

# Without a `neg_threshold`, speech ends so far below `threshold`.
_RELEASE_MARGIN, _MIN_RELEASE = 0.15, 0.01


@dataclass
class VadOptions:
    threshold: float = 0.5
    neg_threshold: float | None = None
    min_speech_duration_ms: int = 0
    max_speech_duration_s: float = math.inf
    min_silence_duration_ms: int = 2000
    speech_pad_ms: int = 400


def vad_values(given: Any) -> dict[str, Any]:
    """Read a dictionary, or the `VadOptions` of either library."""
    if not (given is None or isinstance(given, Mapping) or is_dataclass(given)):
        raise InvalidRequestError("vad_parameters must be a dictionary or VadOptions", "vad_parameters")
    values = dict(given) if isinstance(given, Mapping) else vars(given) if given else {}
    for name in values.keys() - {field.name for field in fields(VadOptions)}:
        raise InvalidRequestError(f"vad_parameters has no {shown(name)}", "vad_parameters")
    return values


def get_speech_timestamps(
    audio: NDArray[Any], vad_options: VadOptions | None = None, sampling_rate: int = SAMPLE_RATE, **named: Any
) -> list[dict[str, int]]:
    """Return the `start` and `end` of each stretch of speech, in samples."""
    check_sampling_rate(sampling_rate)
    options = VadOptions(**vad_values(vad_options) | vad_values(named))
    padding, min_pause, min_length = (
        round(milliseconds * SAMPLE_RATE / 1000)
        for milliseconds in (
            options.speech_pad_ms,
            options.min_silence_duration_ms,
            options.min_speech_duration_ms,
        )
    )
    max_length = options.max_speech_duration_s * SAMPLE_RATE - 2 * padding
    if max_length < 1:
        message = "max_speech_duration_s must be longer than speech_pad_ms on both sides"
        raise InvalidRequestError(message, "max_speech_duration_s")
    if not len(audio):
        return []
    release = options.neg_threshold
    if release is None:
        release = max(options.threshold - _RELEASE_MARGIN, _MIN_RELEASE)
    with from_array(audio) as recording:
        end = recording.num_samples
        spans = [
            part.spans[0]
            for start, stop in speech_runs(recording, 0, options.threshold, release, min_pause)
            if stop - start > min_length
            for part in cut_at_pauses(AudioChunk(recording, 0, ((start, stop),)), int(min(max_length, end)))
        ]
    # Neighbours share a pause that is too short for the padding of both.
    bounds = [0, *((before[1] + after[0]) // 2 for before, after in pairwise(spans)), end]
    return [
        {"start": max(start - padding, earliest), "end": min(stop + padding, latest)}
        for (start, stop), (earliest, latest) in zip(spans, pairwise(bounds), strict=False)
    ]
