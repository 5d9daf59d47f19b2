"""Decoding a file into an array, as `faster_whisper.audio` does."""

from stapes.audio.containers.source import Source
from stapes.audio.decode import decode
from stapes.audio.recording import SAMPLE_RATE, Samples
from stapes.errors import InvalidRequestError
from stapes.faster_whisper.utils import get_logger


def decode_audio(
    input_file: Source, sampling_rate: int = SAMPLE_RATE, split_stereo: bool = False
) -> Samples | tuple[Samples, Samples]:
    """Return float32 samples, or with `split_stereo` those of the left and the right channel."""
    check_sampling_rate(sampling_rate)
    with decode(input_file, separate=split_stereo) as recording:
        for warning in recording.warnings:
            get_logger().warning("%s", warning)
        if recording.channels > 2:
            message = f"split_stereo needs one or two channels, and this file has {recording.channels}"
            raise InvalidRequestError(message, "split_stereo")
        first = recording.read(0, recording.num_samples)
        if not split_stereo:
            return first
        return first, recording.read(0, recording.num_samples, recording.channels - 1)


def check_sampling_rate(sampling_rate: int) -> None:
    if sampling_rate != SAMPLE_RATE:
        raise InvalidRequestError(f"sampling_rate is supported only as {SAMPLE_RATE}", "sampling_rate")
