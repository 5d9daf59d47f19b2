"""A clip that is ready to send: its bytes in the chosen format, and its measured length."""

import io
import wave
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from stapes.audio.containers.selection import TrackChoice
from stapes.audio.containers.source import open_content
from stapes.audio.containers.timeline import without_gaps
from stapes.audio.containers.track import read_track
from stapes.audio.convert import to_float
from stapes.audio.manifest import Clip
from stapes.errors import StapesError


@dataclass(frozen=True)
class Sample:
    """A clip with the file name and bytes that are uploaded for it."""

    clip: Clip
    name: str
    data: bytes = field(repr=False)
    seconds: float
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_clip(cls, clip: Clip, *, as_wav: bool) -> Self:
        """Decode a clip to measure its length. With `as_wav`, also convert it as vLLM's client does.

        That client sends 16-bit WAV at the recording's own rate.
        """
        original, converted, seconds = clip.read(), io.BytesIO(), 0.0
        warnings: list[str] = []
        writer: wave.Wave_write | None = None
        track = TrackChoice(languages=(clip.language,))  # As the server would choose from the original.
        try:
            with open_content(original) as content:
                for samples, rate in without_gaps(read_track(content, warnings, track)):
                    seconds += samples.shape[1] / rate
                    if as_wav:
                        writer = _checked_writer(writer, converted, len(samples), rate)
                        scaled = (to_float(samples).T * 32768).round().clip(-32768, 32767)
                        writer.writeframes(scaled.astype(np.dtype("<i2")).tobytes())
            if not seconds:
                raise StapesError("it has no samples")
        except StapesError as error:
            raise StapesError(f"{clip.audio}: {error}") from None
        finally:
            if writer:
                writer.close()
        name, data = ("audio.wav", converted.getvalue()) if as_wav else (clip.audio.name, original)
        return cls(clip, name, data, seconds, tuple(warnings))

    def truncated(self, seconds: float) -> Self:
        """The first `seconds` of a WAV sample."""
        with wave.open(io.BytesIO(self.data)) as whole, wave.open(file := io.BytesIO(), "wb") as part:
            part.setparams(whole.getparams())
            part.writeframes(whole.readframes(round(seconds * whole.getframerate())))
        return replace(self, data=file.getvalue(), seconds=min(seconds, self.seconds))


def _checked_writer(
    writer: wave.Wave_write | None, file: io.BytesIO, channels: int, rate: int
) -> wave.Wave_write:
    if writer is None:
        writer = wave.open(file, "wb")  # noqa: SIM115
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
    if (writer.getnchannels(), writer.getframerate()) != (channels, rate):
        raise StapesError("its format changes midway, so it needs --audio-format original")
    return writer
