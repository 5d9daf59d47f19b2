"""Whether a file is as long as it says, found out without decoding it.

A header can be wrong, and where there is none FFmpeg guesses from the first frames. So a stated duration
alone refuses nothing: the file is sampled at places all through it, and each must bear the duration out.
"""

from itertools import islice

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

from stapes.audio.containers.source import CONTAINER_OPTIONS, Content

# More probes, and more packets in each, make a wrong refusal less likely and the check slower.
_NUM_PROBES, _PACKETS_PER_PROBE = 16, 64
# Formats whose frames have no timestamps, so FFmpeg can only seek in them by reading all that comes before.
_BARE_FORMATS = {"aac", "ac3", "eac3", "mp3"}
# A seek lands on the nearest place that the container indexes, which is rarely further off than this.
_SEEK_ERROR_SECONDS = 30.0
# Codec delay and padding are in the stated duration, though they are not decoded.
_MARGIN_SECONDS = 1.0


def stated_seconds(container: InputContainer) -> float:
    """The duration that the container states, or 0 if it states none."""
    return max(container.duration or 0, 0) / av.time_base


def is_longer_than(content: Content, container: InputContainer, track: AudioStream, seconds: float) -> bool:
    """Whether the track is sure to last over `seconds`. This moves the container's read position."""
    seconds += _MARGIN_SECONDS
    try:
        if container.format.name in _BARE_FORMATS:
            return _min_seconds(content, container.format.name) > seconds
        return _has_audio_throughout(container, track, seconds)
    except (av.FFmpegError, OverflowError):
        return False


def _has_audio_throughout(container: InputContainer, track: AudioStream, seconds: float) -> bool:
    """Whether there are packets at even steps up to `seconds`. A timestamp that merely jumps leaves none."""
    if not track.time_base:
        return False
    tick, start = float(track.time_base), track.start_time or 0
    for probe in range(1, _NUM_PROBES + 1):
        target = seconds * probe / _NUM_PROBES
        container.seek(start + round(target / tick), stream=track, any_frame=True)
        times = ((packet.pts - start) * tick for packet in container.demux(track) if packet.pts is not None)
        found = next((time for time in times if not 0 < target - time < _SEEK_ERROR_SECONDS), None)
        if found is None or not 0 <= found - target < _SEEK_ERROR_SECONDS:
            return False
    return True


def _min_seconds(content: Content, format_name: str) -> float:
    """A lower bound on the duration of a bare stream, from the highest bit rate among the probes."""
    densest = 0.0
    for probe in range(_NUM_PROBES):
        part = content.part(content.size * probe // _NUM_PROBES, content.size)
        with av.open(
            part, "r", format_name, container_options=CONTAINER_OPTIONS, metadata_errors="replace"
        ) as sample:
            # The first packets may be the rest of a frame that was cut.
            packets = [p for p in islice(sample.demux(audio=0), 2, 2 + _PACKETS_PER_PROBE) if p.duration]
            if len(packets) < _PACKETS_PER_PROBE:
                return 0.0
            seconds = sum(float((packet.duration or 0) * packet.time_base) for packet in packets)
            densest = max(densest, sum(packet.size for packet in packets) / seconds)
    return content.size / densest
