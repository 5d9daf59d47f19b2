"""Signals and media files for the audio tests."""

import io
import wave
from fractions import Fraction

import av
import numpy as np

from stapes.audio.recording import FRAME_SAMPLES, Recording


def tone(seconds, rate=16000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def amplitude(samples, hertz=440):
    """The strength of one frequency in 16 kHz samples."""
    return 2 * abs(np.mean(samples * np.exp(-2j * np.pi * hertz * np.arange(len(samples)) / 16000)))


def samples_of(recording):
    with recording:
        return recording.read(0, recording.num_samples)


def marked(samples, speech=None, probability=1.0):
    """A recording whose speech is the given (start, stop) seconds, or all of it."""
    row = np.zeros(-(-len(samples) // FRAME_SAMPLES), np.uint8)
    for start, stop in [(0, 1e6)] if speech is None else speech:
        row[round(start * 16000 / FRAME_SAMPLES) : round(stop * 16000 / FRAME_SAMPLES)] = 255 * probability
    return Recording(samples, row[None])


def wav(pcm, rate=16000):
    """A 16-bit WAV file from int16 of shape (time,) or (time, channels)."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((pcm.shape[1] if pcm.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes(pcm.astype("<i2").tobytes())
    return file.getvalue()


def encode(container, codec, *tracks, rate=16000, options=None, default_track=None, tags=()):
    """A file with one audio track for each array of shape (time,) or (2, time)."""
    file = io.BytesIO()
    tracks = [np.atleast_2d(track) for track in tracks]
    with av.open(file, "w", format=container, options=options) as output:
        streams = [output.add_stream(codec, rate, layout=["mono", "stereo"][len(t) - 1]) for t in tracks]
        for stream, tag in zip(streams, tags, strict=False):
            stream.metadata["language"] = tag
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default
        for stream, track in zip(streams, tracks, strict=True):
            for start in range(0, track.shape[1], 4096):
                block = np.ascontiguousarray(track[:, start : start + 4096])
                frame = av.AudioFrame.from_ndarray(block, "fltp", stream.layout.name)
                frame.sample_rate, frame.pts = rate, start
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
    return file.getvalue()


def beeps(seconds, starts, rate=16000):
    """Silence, with a tone of 0.3 s at each of the `starts`."""
    samples, beep = np.zeros(round(seconds * rate), np.float32), tone(0.3, rate)
    for start in starts:
        samples[round(start * rate) :][: len(beep)] = beep
    return samples


def beep_times(recording):
    with recording:
        loud = np.flatnonzero(np.abs(recording.read(0, recording.num_samples)) > 0.25)
    return (loud[np.diff(loud, prepend=-(10**6)) > 8000] / 16000).tolist()


def movie(kind, samples, *, place=lambda seconds: seconds, clock=0, picture=True, options=None):
    """A video of `kind`, which is (container, video codec, audio codec, sample rate).

    `place` gives the time at which an audio packet is to play, or None for one that is lost. The picture
    begins at 0 and lasts as long as the sound. `clock` is added to every timestamp.
    """
    container, video_codec, audio_codec, rate = kind
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        if picture:
            video = output.add_stream(video_codec, 25, width=16, height=16)
            video.codec_context.thread_count = 1
        audio = output.add_stream(audio_codec, rate, layout="mono")
        output.start_encoding()
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        packets = []
        for packet in [*audio.encode(frame), *audio.encode(None)]:
            if (seconds := place(float(packet.pts * packet.time_base))) is not None:
                packet.pts = packet.dts = round((seconds + clock) / packet.time_base)
                packets.append(packet)
        if picture:
            end = float(packets[-1].pts * packets[-1].time_base) - clock
            for tick in np.linspace(0, 25 * end, min(round(end), 100) + 1).round().astype(int).tolist():
                image = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), "yuv420p")
                image.pts, image.time_base = tick + 25 * clock, Fraction(1, 25)
                packets += video.encode(image)
            packets += video.encode(None)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
