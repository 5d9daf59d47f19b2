"""The audio track of a media file, read through FFmpeg with a note of all that could not be read."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.format import Flags
from av.stream import Discard, Disposition, Stream

from stapes.audio.containers.integrity import is_complete, is_complete_mp3_frame
from stapes.audio.containers.length import is_longer_than, stated_seconds
from stapes.audio.containers.ogg import split_chain
from stapes.audio.containers.selection import (
    MAIN_TRACK,
    TrackChoice,
    TrackInfo,
    choose_track,
    is_every_players_choice,
)
from stapes.audio.containers.source import CONTAINER_OPTIONS, Content
from stapes.audio.containers.timeline import Clock, Frame, Timeline, VideoClock
from stapes.audio.convert import Gap, PcmBlock, too_long_error
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError

_PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")
_TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_SECONDARY = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}

# These store their timestamps. For the others FFmpeg works them out, at times from the bit rate alone.
_TIMED_FORMATS = frozenset(
    ("asf", "avi", "flac", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg", "rm", "wtv")
)
# These list no streams, so sound that begins after the few megabytes that FFmpeg studies would be missed.
# They are then searched to the end, keeping no packets in memory.
_UNLISTED_STREAM_FORMATS = {"flv", "mpeg"}
_PROBE_ALL = {"probesize": str(1 << 40), "analyzeduration": str(1 << 40), "fflags": "+nobuffer"}
# A demuxer may step past damage at its next read, or fail forever. After so many failures the rest is given
# up.
_MAX_FAILED_READS_IN_A_ROW = 16
# Lossy codecs do pass full scale, but by 60 dB only on damaged data.
_MAX_DECODED_AMPLITUDE = 1000.0
_MAX_TIMES_LISTED = 5  # in a warning


def read_track(
    content: Content,
    warnings: list[str],
    choice: TrackChoice = MAIN_TRACK,
    limits: RequestLimits | None = None,
    separate: bool = False,
    on_other_track: Callable[[int], None] | None = None,
) -> Iterator[PcmBlock | Gap]:
    """Yield the chosen audio track on the player's timeline, and add to `warnings` whatever is left out.

    A file that is plainly longer than `limits` allow is refused before it is decoded. `on_other_track` is
    given the track's number if a player might play another one.
    """
    timeline = Timeline()
    complete = True
    for part in split_chain(content):
        with ExitStack() as stack:
            try:
                container = stack.enter_context(_open(part))
                track = select_track(container, choice, warnings, on_other_track)
            except InvalidRequestError:
                if not timeline.seconds:
                    raise
                timeline.note_damage()
                continue
            if limits is not None:
                channels = max(track.layout.nb_channels, 1) if separate else 1
                allowed = limits.max_audio_seconds / channels - timeline.seconds
                if stated_seconds(container) > allowed:
                    if is_longer_than(part, container, track, allowed):
                        raise too_long_error(limits, channels)
                    container.close()  # The check has moved it, and not every format can seek back.
                    container = stack.enter_context(_open(part))
                    track = select_track(container, choice, [])
            reader = TrackReader(container, track)
            yield from timeline.place(reader.frames(), reader.clock)
            if reader.has_unplaced_damage:
                timeline.note_damage()
            seconds = max(timeline.seconds - timeline.sound_start, reader.stated_seconds) + reader.stated_lead
            complete = complete and not reader.stopped_early and is_complete(part, track, seconds)
    if not timeline.seconds and (timeline.damaged_at or not complete):
        raise InvalidRequestError("the audio cannot be decoded: it is cut short or damaged", param="file")
    warnings += describe_faults(timeline)
    if not complete:
        warnings.append(
            f"The file is cut short or damaged, so there may be more than the {timeline.seconds:.1f} s "
            "that could be read."
        )


def _open(content: Content) -> InputContainer:
    if not content.size:
        raise InvalidRequestError("the file is empty", param="file")
    if content.read_at(0, 16).startswith(_PLAYLIST_STARTS):
        raise InvalidRequestError("the file is a playlist; send the audio itself", param="file")
    try:
        container = _probe(content, {})
        if container.streams.audio or container.format.name not in _UNLISTED_STREAM_FORMATS:
            return container
        container.close()
        container = _probe(content, _PROBE_ALL)
        container.seek(container.start_time or 0)
        return container
    except av.FFmpegError as error:
        message = "the file cannot be decoded: it is not in a known audio or video format, or it is damaged"
        raise InvalidRequestError(message, param="file") from error


def _probe(content: Content, options: dict[str, str]) -> InputContainer:
    content.seek(0)
    return av.open(content, "r", container_options=CONTAINER_OPTIONS | options, metadata_errors="replace")


def select_track(
    container: InputContainer,
    choice: TrackChoice,
    warnings: list[str],
    on_other_track: Callable[[int], None] | None = None,
) -> AudioStream:
    """Choose an audio track, and have FFmpeg pass over all other streams."""
    tracks = [
        TrackInfo(
            number=number,
            tag=track.language or "",
            is_default=bool(track.disposition & Disposition.default),
            is_secondary=bool(track.disposition & _SECONDARY),
            is_decodable=track.codec_context is not None,
        )
        for number, track in enumerate(container.streams.audio, 1)
    ]
    info = choose_track(tracks, choice, warnings)
    if on_other_track and not is_every_players_choice(tracks, info):
        on_other_track(info.number)
    chosen = container.streams.audio[info.number - 1]
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    chosen.codec_context.thread_count = 1
    return chosen


class TrackReader:
    """Decodes one track into frames with their timestamps, going on past damage."""

    def __init__(self, container: InputContainer, track: AudioStream) -> None:
        self._container = container
        self._track = track
        self._codec = track.codec_context
        self._codec_name = self._codec.name
        self._tick = float(track.time_base or 0)
        self._is_timed = container.format.name.split(",")[0] in _TIMED_FORMATS
        videos = [
            video for video in container.streams.video if not video.disposition & Disposition.attached_pic
        ]
        self.clock = _clock_of(container, is_alone=not videos and len(container.streams.audio) == 1)
        self._video: Stream | None = None
        self._video_clock: VideoClock | None = None
        if videos and self.clock.may_restart and self.clock.zero is not None:
            self._video, self._video_clock = videos[0], VideoClock(-self.clock.zero, 0.0)
            self._video.discard = Discard.default
        self.stated_seconds = 0.0  # By the packets' own durations, which may include pauses in recording.
        self.stated_lead = 0.0  # A fragmented MP4 counts the time before its first packet as the track's.
        self.stopped_early = False
        self.has_unplaced_damage = False  # since the last frame

    def frames(self) -> Iterator[Frame]:
        correction = 0.0  # seconds by which FFmpeg's estimated timestamps differ from the decoded audio
        is_first = True
        for packet in self._packets():
            pts, blocks = self._decode(packet)
            if not blocks:
                continue
            timestamp = None if pts is None or packet is None else pts * self._tick + correction
            stated = (packet.duration or 0) * self._tick if packet is not None else 0.0
            if is_first and timestamp and self._track.start_time == 0:
                self.stated_lead = max(timestamp, 0.0)
            is_first = False
            self.stated_seconds += stated
            if not self._is_timed and not stated:
                timestamp = None
            for block in blocks:
                seconds = block.samples.shape[1] / block.rate
                yield Frame(block, seconds, timestamp, self.has_unplaced_damage, self._video_clock)
                timestamp, self.has_unplaced_damage = None, False
                stated -= seconds
            if not self._is_timed:
                correction -= stated

    def _packets(self) -> Iterator["av.Packet[Any] | None"]:
        """Every packet of the track that can be read, then None to drain the codec."""
        streams = [self._track] if self._video is None else [self._track, self._video]
        failures = 0
        while failures < _MAX_FAILED_READS_IN_A_ROW:
            try:
                for packet in self._container.demux(streams):
                    if self._video_clock is not None and packet.stream is self._video:
                        if packet.dts is not None:
                            self._video_clock = self._video_clock.after(float(packet.dts * packet.time_base))
                    elif packet.size:
                        failures = 0
                        yield packet
                break
            except av.FFmpegError:
                failures += 1
                self.has_unplaced_damage = True
        else:
            self.stopped_early = True
        yield None

    def _decode(self, packet: "av.Packet[Any] | None") -> tuple[int | None, list[PcmBlock]]:
        """The packet's audio, and the timestamp of its first sample."""
        try:
            frames = [frame for frame in self._codec.decode(packet) if frame.samples and frame.sample_rate]
        except av.FFmpegError:
            # Tags that were appended to a bare stream reach the codec as if they were audio.
            if packet is None or not bytes(packet).startswith(_TAG_STARTS):
                self.has_unplaced_damage = True
            return None, []
        if not frames:
            return None, []
        # The frame's own timestamp allows for the samples that the codec skips at the start.
        pts = frames[0].pts if self._is_timed or packet is None else packet.pts
        blocks = [to_pcm_block(frame) for frame in frames]
        if self._codec_name.startswith("pcm_"):
            return pts, blocks  # Wild values here are what the file holds, and are refused later.
        if packet is not None and self._hides_damage(packet, blocks[0].rate):
            self.has_unplaced_damage = True
        for index, (samples, rate) in enumerate(blocks):
            if samples.dtype.kind == "f" and not np.abs(samples).max() <= _MAX_DECODED_AMPLITUDE:
                self.has_unplaced_damage = True
                blocks[index] = PcmBlock(np.zeros_like(samples), rate)
        return pts, blocks

    def _hides_damage(self, packet: "av.Packet[Any]", rate: int) -> bool:
        """Whether a packet is damaged although the codec decoded it without an error."""
        is_mp3 = self._codec_name in ("mp3", "mp3float")
        return packet.is_corrupt or (is_mp3 and not is_complete_mp3_frame(bytes(packet), rate))


def _clock_of(container: InputContainer, *, is_alone: bool) -> Clock:
    """Read the container's clock. Players count from the earliest stream, so a lone track begins at 0."""
    start = None if container.start_time is None else container.start_time / av.time_base
    # Formats differ in whether their duration counts from 0 or from the start, so this allows for both.
    end = max(start or 0, 0) + (stated_seconds(container) or math.inf)
    may_restart = bool(container.format.flags & cast(int, Flags.ts_discont.value))
    return Clock(None if is_alone else start, end, may_restart)


def to_pcm_block(frame: av.AudioFrame) -> PcmBlock:
    """The samples of a decoded frame, planar or interleaved, as (channels, time)."""
    dtype = _SAMPLE_TYPES[frame.format.name.removesuffix("p")]
    planes = cast(list[bytes], frame.planes)
    if frame.format.is_planar:
        samples = np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes])
    else:
        channels = frame.layout.nb_channels
        samples = np.frombuffer(planes[0], dtype, frame.samples * channels).reshape(-1, channels).T
    return PcmBlock(samples, frame.sample_rate)


def describe_faults(timeline: Timeline) -> list[str]:
    """Warnings for the damage and the clock jumps that the timeline has recorded."""
    warnings = []
    if timeline.damaged_at:
        listed = _describe_times(timeline.damaged_at)
        warnings.append(f"The audio is damaged or missing near {listed}; words there may be lost.")
    if timeline.jumped_at:
        listed = _describe_times(timeline.jumped_at)
        warnings.append(f"The file's clock jumps near {listed}; the times go on as if it did not.")
    return warnings


def _describe_times(times: list[float]) -> str:
    listed = ", ".join(f"{time:.1f} s" for time in times[:_MAX_TIMES_LISTED])
    if len(times) > _MAX_TIMES_LISTED:
        listed += f" and {len(times) - _MAX_TIMES_LISTED} more places"
    return listed
