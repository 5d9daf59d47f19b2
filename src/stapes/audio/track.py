"""The audio track of a media file, read through FFmpeg with a note of all that could not be read."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard, Disposition

from stapes.audio.convert import BLOCK_SAMPLES, Chunk
from stapes.audio.integrity import is_whole, is_whole_mp3_frame
from stapes.audio.ogg import split_chain
from stapes.audio.selection import MAIN_TRACK, TrackChoice, TrackInfo, choose_track
from stapes.audio.source import Content
from stapes.errors import InvalidRequestError

# Playlists and reference movies name other files and addresses. With no protocol allowed, FFmpeg can open
# none of them, whatever the format.
CONTAINER_OPTIONS = {"protocol_whitelist": "none"}
_PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")
_TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_SECONDARY = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}

# A smaller step in the timestamps is jitter. A larger one is more likely a new clock than lost audio.
_MIN_GAP_SECONDS, _MAX_FILLED_GAP_SECONDS = 0.1, 60.0
_MAX_FAILED_READS_IN_A_ROW = 16
# Lossy codecs do pass full scale, but by 60 dB only on damaged data.
_MAX_DECODED_AMPLITUDE = 1000.0


def read_track(content: Content, warnings: list[str], choice: TrackChoice = MAIN_TRACK) -> Iterator[Chunk]:
    """Yield the chosen audio track frame by frame, and add to `warnings` whatever is left out."""
    timeline = _Timeline()
    whole = True
    for part in split_chain(content):
        start = timeline.seconds
        with ExitStack() as stack:
            try:
                container = stack.enter_context(_open(part))
                track = _choose_track(container, choice, warnings)
            except InvalidRequestError:
                if not start:
                    raise
                timeline.note_damage()
                continue
            reader = _Reader(track, timeline)
            yield from reader.chunks(container)
            seconds = max(timeline.seconds - start, reader.stated_seconds)
            whole = whole and not reader.stopped_early and is_whole(part, track, seconds)
    if not timeline.seconds and (timeline.damaged_at or not whole):
        raise InvalidRequestError("the audio cannot be decoded: it is cut short or damaged", param="file")
    if timeline.damaged_at:
        warnings.append(_describe_damage(timeline.damaged_at))
    if not whole:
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
        return av.open(content, "r", container_options=CONTAINER_OPTIONS, metadata_errors="replace")
    except av.FFmpegError as error:
        message = "the file cannot be decoded: it is not in a known audio or video format, or it is damaged"
        raise InvalidRequestError(message, param="file") from error


def _choose_track(container: InputContainer, choice: TrackChoice, warnings: list[str]) -> AudioStream:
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
    chosen = container.streams.audio[choose_track(tracks, choice, warnings).number - 1]
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    chosen.codec_context.thread_count = 1
    return chosen


class _Timeline:
    """How much audio has been read, and where it was damaged."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.damaged_at: list[float] = []

    def note_damage(self) -> None:
        if not self.damaged_at or self.seconds > self.damaged_at[-1] + 1:
            self.damaged_at.append(self.seconds)


class _Reader:
    """Decodes one track, going on past damage."""

    def __init__(self, track: AudioStream, timeline: _Timeline) -> None:
        self._track = track
        self._timeline = timeline
        self._codec = track.codec_context
        self._codec_name = self._codec.name
        self._tick = float(track.time_base or 0)
        self._next_timestamp: float | None = None
        self.stated_seconds = 0.0  # By the packets' own durations, which may include pauses in recording.
        self.stopped_early = False

    def chunks(self, container: InputContainer) -> Iterator[Chunk]:
        for packet in self._packets(container):
            decoded = self._decode(packet)
            if not decoded:
                continue
            seconds = sum(chunk.samples.shape[1] / chunk.rate for chunk in decoded)
            if packet is not None and packet.pts is not None:
                yield from self._fill_gap(packet.pts * self._tick, like=decoded[0])
                stated = (packet.duration or 0) * self._tick
                self.stated_seconds += stated
                self._next_timestamp = packet.pts * self._tick + max(seconds, stated)
            elif self._next_timestamp is not None:
                self._next_timestamp += seconds
            self._timeline.seconds += seconds
            yield from decoded

    def _packets(self, container: InputContainer) -> Iterator["av.Packet[Any] | None"]:
        """Every packet that can be read, then None to drain the codec."""
        failures = 0
        while failures < _MAX_FAILED_READS_IN_A_ROW:
            try:
                for packet in container.demux(self._track):
                    if packet.size:
                        failures = 0
                        yield packet
                break
            except av.FFmpegError:
                failures += 1
                self._timeline.note_damage()
        else:
            self.stopped_early = True
        yield None

    def _decode(self, packet: "av.Packet[Any] | None") -> list[Chunk]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            # Tags that were appended to a bare stream reach the codec as if they were audio.
            if packet is None or not bytes(packet).startswith(_TAG_STARTS):
                self._timeline.note_damage()
            return []
        chunks = [to_chunk(frame) for frame in frames if frame.samples and frame.sample_rate]
        if self._codec_name.startswith("pcm_"):
            return chunks  # Wild values here are what the file holds, and are refused later.
        if packet is not None and chunks and self._hides_damage(packet, chunks[0].rate):
            self._timeline.note_damage()
        for index, (samples, rate) in enumerate(chunks):
            if samples.dtype.kind == "f" and not np.abs(samples).max() <= _MAX_DECODED_AMPLITUDE:
                self._timeline.note_damage()
                chunks[index] = Chunk(np.zeros_like(samples), rate)
        return chunks

    def _hides_damage(self, packet: "av.Packet[Any]", rate: int) -> bool:
        is_mp3 = self._codec_name in ("mp3", "mp3float")
        return packet.is_corrupt or (is_mp3 and not is_whole_mp3_frame(bytes(packet), rate))

    def _fill_gap(self, timestamp: float, like: Chunk) -> Iterator[Chunk]:
        """Put silence in the place of missing audio, so that what follows keeps its time."""
        gap = 0.0 if self._next_timestamp is None else timestamp - self._next_timestamp
        if gap < _MIN_GAP_SECONDS:
            return
        self._timeline.note_damage()
        if gap <= _MAX_FILLED_GAP_SECONDS:
            self._timeline.seconds += gap
            silence = np.broadcast_to(np.float32(0), (len(like.samples), round(gap * like.rate)))
            for start in range(0, silence.shape[1], BLOCK_SAMPLES):
                yield Chunk(silence[:, start : start + BLOCK_SAMPLES], like.rate)


def to_chunk(frame: av.AudioFrame) -> Chunk:
    dtype = _SAMPLE_TYPES[frame.format.name.removesuffix("p")]
    planes = cast(list[bytes], frame.planes)
    if frame.format.is_planar:
        samples = np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes])
    else:
        channels = frame.layout.nb_channels
        samples = np.frombuffer(planes[0], dtype, frame.samples * channels).reshape(-1, channels).T
    return Chunk(samples, frame.sample_rate)


def _describe_damage(times: list[float]) -> str:
    places = ", ".join(f"{time:.1f} s" for time in times[:5])
    if len(times) > 5:
        places += f" and {len(times) - 5} more places"
    return f"The audio is damaged or missing near {places}; words there may be lost."
