"""Live audio from a pipe, which holds raw PCM or a container, as 16 kHz float32."""

from collections.abc import Iterator
from typing import IO

import av

from stapes.audio.containers.selection import MAIN_TRACK, TrackChoice
from stapes.audio.containers.source import CONTAINER_OPTIONS
from stapes.audio.containers.timeline import Timeline, without_gaps
from stapes.audio.containers.track import TrackReader, describe_faults, select_track
from stapes.audio.convert import PcmBlock, mono_blocks
from stapes.audio.pcm import PcmReader
from stapes.audio.recording import SAMPLE_RATE, Samples
from stapes.errors import InvalidRequestError

# How WAV, Ogg, FLAC, tagged MP3, Matroska, CAF, AU and AMR streams begin.
_SIGNATURES = (b"RIFF", b"RF64", b"OggS", b"fLaC", b"ID3", b"\x1aE\xdf\xa3", b"caff", b".snd", b"#!AM")
_SIGNATURE_BYTES = 8
_PIPE_BYTES = 64 << 10  # The most that is read at a time, which is what a pipe holds on Linux.


class _Pipe:
    """A reader that returns what has arrived without waiting for more.

    It first replays `head`, the bytes that were read to recognise the format.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._read = getattr(file, "read1", file.read)
        self.head: bytes = file.read(_SIGNATURE_BYTES) or b""

    def read(self, count: int) -> bytes:
        data, self.head = self.head[:count], self.head[count:]
        return data or self._read(count)


def read_pipe(
    file: IO[bytes], rate: int | None, choice: TrackChoice = MAIN_TRACK, warnings: list[str] | None = None
) -> Iterator[Samples]:
    """Yield a pipe's audio as it arrives.

    A stream that begins like WAV, Ogg, FLAC, tagged MP3 or WebM is decoded. Any other is 16-bit PCM.
    """
    pipe = _Pipe(file)
    if pipe.head[4:] == b"ftyp":
        raise InvalidRequestError("MP4 cannot be read as it comes; pipe WAV, or leave out --live", "file")
    if not pipe.head.startswith(_SIGNATURES):
        if choice.number not in (None, 1):
            raise InvalidRequestError("bare samples have only one audio track", "audio_track")
        reader = PcmReader(rate=rate or SAMPLE_RATE)
        while data := pipe.read(_PIPE_BYTES):
            yield reader.read(data)
        yield reader.drain()
    elif rate:
        raise InvalidRequestError("the stream states its own rate, so none can be given", "rate")
    else:
        yield from mono_blocks(_decode_stream(pipe, choice, [] if warnings is None else warnings))


def _decode_stream(pipe: _Pipe, choice: TrackChoice, warnings: list[str]) -> Iterator[PcmBlock]:
    # A recorder's header cannot know the length, and FFmpeg would wait for seconds to study the stream.
    options = CONTAINER_OPTIONS | {"probesize": "4096", "analyzeduration": "1", "ignore_length": "1"}
    try:
        with av.open(pipe, "r", container_options=options) as container:
            if not container.streams.audio:
                raise InvalidRequestError("the stream has no audio", "file")
            reader = TrackReader(container, select_track(container, choice, warnings))
            # Live audio cannot wait to see whether a jump is real, and a long gap would take long to play.
            timeline = Timeline(lookahead_seconds=0)
            yield from without_gaps(timeline.place(reader.frames(), reader.clock._replace(may_restart=True)))
            if reader.has_unplaced_damage:
                timeline.note_damage()
            warnings += describe_faults(timeline)
    except av.FFmpegError as error:
        raise InvalidRequestError(
            f"the stream cannot be decoded any further: {error.strerror}", "file"
        ) from None
