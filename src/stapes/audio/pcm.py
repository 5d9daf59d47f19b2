"""Live audio input: raw PCM in pieces of any size, as 16 kHz float32.

PyAV is imported only when it is needed, which spares most servers' web process 16 MB.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np

from stapes.audio.convert import check_format, to_float
from stapes.audio.recording import SAMPLE_RATE, Samples

if TYPE_CHECKING:
    import av

Encoding = Literal["pcm16", "mulaw", "alaw"]


class PcmReader:
    """Converts one channel of raw samples. A piece may end in the middle of a sample."""

    def __init__(self, encoding: Encoding = "pcm16", rate: int = SAMPLE_RATE) -> None:
        check_format(rate, 1)
        self.encoding, self.rate = encoding, rate
        self._companding = None if encoding == "pcm16" else _companding_table(encoding)
        self._half_sample = b""
        self._resampler: av.AudioResampler | None = None

    def read(self, data: bytes) -> Samples:
        if self._companding is not None:
            return self.resample(self._companding[np.frombuffer(data, np.uint8)])
        data = self._half_sample + data
        self._half_sample = data[len(data) // 2 * 2 :]
        return self.resample(to_float(np.frombuffer(data, "<i2", len(data) // 2)))

    def resample(self, samples: Samples) -> Samples:
        if self.rate == SAMPLE_RATE or not len(samples):
            return samples
        import av

        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = self.rate
        self._resampler = self._resampler or av.AudioResampler(rate=SAMPLE_RATE, threads=1)
        return _concatenate(self._resampler.resample(frame))

    def drain(self) -> Samples:
        """Return the few samples that the resampler holds back, at the end of the stream."""
        resampler, self._resampler = self._resampler, None
        return _concatenate(resampler.resample(None) if resampler else [])


def _concatenate(frames: list["av.AudioFrame"]) -> Samples:
    return np.concatenate([np.empty(0, np.float32), *(frame.to_ndarray()[0] for frame in frames)])


def _companding_table(encoding: Encoding) -> Samples:
    """The value of each G.711 byte, from FFmpeg's own decoder."""
    import av

    codec = av.AudioCodecContext.create(f"pcm_{encoding}", "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout = 8000, "mono"
    return to_float(codec.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0])
