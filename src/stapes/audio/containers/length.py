"""Whether a file is as long as it says, found out without decoding it.

A header can be wrong, and where there is none FFmpeg guesses from the first frames. So a stated duration
alone refuses nothing: the file is sampled at places all through it, and each must bear the duration out.
"""

from itertools import islice

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

from stapes.audio.containers.source import CONTAINER_OPTIONS, Content

_PLACES = 16
# Their frames have no timestamps, so FFmpeg can only seek in them by reading all that comes before.
_BARE_FORMATS = {"aac", "ac3", "eac3", "mp3"}
_PACKETS_PER_PLACE = 64
# A seek lands on the nearest place that the container indexes, which is rarely further off than this.
_SEEK_ERROR_SECONDS = 30.0
# Codec delay and padding are in the stated duration, though they are not decoded.
_MARGIN_SECONDS = 1.0


def stated_seconds(container: InputContainer) -> float:
    """0 if the file states none."""
    return max(container.duration or 0, 0) / av.time_base


def lasts_longer(content: Content, container: InputContainer, track: AudioStream, seconds: float) -> bool:
    """Whether the track is sure to last over `seconds`. This leaves the container at some other place."""
    seconds += _MARGIN_SECONDS
    try:
        if container.format.name in _BARE_FORMATS:
            return _least_seconds(content, container.format.name) > seconds
        return _has_audio_throughout(container, track, seconds)
    except (av.FFmpegError, OverflowError):
        return False


def _has_audio_throughout(container: InputContainer, track: AudioStream, seconds: float) -> bool:
    """Whether packets lie at even steps up to `seconds`, as they do not where a timestamp merely jumps."""
    if not track.time_base:
        return False
    tick, start = float(track.time_base), track.start_time or 0
    for place in range(1, _PLACES + 1):
        wanted = seconds * place / _PLACES
        container.seek(start + round(wanted / tick), stream=track, any_frame=True)
        times = ((packet.pts - start) * tick for packet in container.demux(track) if packet.pts is not None)
        found = next((time for time in times if not 0 < wanted - time < _SEEK_ERROR_SECONDS), None)
        if found is None or not 0 <= found - wanted < _SEEK_ERROR_SECONDS:
            return False
    return True


def _least_seconds(content: Content, form: str) -> float:
    """The duration of a bare stream, if all of it took as many bytes a second as its densest sample."""
    densest = 0.0
    for place in range(_PLACES):
        part = content.part(content.size * place // _PLACES, content.size)
        with av.open(
            part, "r", form, container_options=CONTAINER_OPTIONS, metadata_errors="replace"
        ) as sample:
            # The first packets may be the rest of a frame that was cut.
            packets = [p for p in islice(sample.demux(audio=0), 2, 2 + _PACKETS_PER_PLACE) if p.duration]
            if len(packets) < _PACKETS_PER_PLACE:
                return 0.0
            seconds = sum(float((packet.duration or 0) * packet.time_base) for packet in packets)
            densest = max(densest, sum(packet.size for packet in packets) / seconds)
    return content.size / densest
