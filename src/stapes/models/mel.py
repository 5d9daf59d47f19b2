"""Whisper's log-mel features, which the Qwen models use too."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import CPU, upload

_FFT_SAMPLES, _HOP_SAMPLES = 400, 160
_NYQUIST = 8000.0
_FLOOR = 1e-10


def mel_filters(bins: int) -> Tensor:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz (15 mels), then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_NYQUIST / 1000) / log_step, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    frequencies = np.linspace(0, _NYQUIST, _FFT_SAMPLES // 2 + 1)
    triangles = np.minimum((frequencies - low) / (peak - low), (high - frequencies) / (high - peak))
    return torch.from_numpy(triangles.clip(min=0) * 2 / (high - low)).float()


class LogMel:
    """Gives [frames, bins]."""

    def __init__(self, bins: int, ops: Backend) -> None:
        self._taper = torch.hann_window(_FFT_SAMPLES, dtype=torch.float32).to(ops.device)
        # A GPU plans its transform anew for each length, so there the lengths go by whole seconds.
        self._step = 1 if ops.device == CPU else 16000
        self._filter = ops.linear(lambda: LinearWeights(mel_filters(bins), keep_float32=True))

    def padded(self, samples: NDArray[np.float32], length: int) -> Tensor:
        """For the clip followed by zeros, if it has fewer than `length` samples."""
        length = max(length, len(samples))
        frames = length // _HOP_SAMPLES
        # Frames past these zeros hear nothing, so they need no transform.
        heard = -(-(len(samples) + 2 * _FFT_SAMPLES) // self._step) * self._step
        padded = torch.zeros(min(heard, length), dtype=torch.float32)
        padded.numpy()[: len(samples)] = samples
        padded = upload(padded, self._taper.device)
        spectrum = torch.stft(padded, _FFT_SAMPLES, _HOP_SAMPLES, window=self._taper, return_complex=True)
        real, imaginary = torch.view_as_real(spectrum.T[:frames]).unbind(2)
        power = (real * real + imaginary * imaginary).contiguous()
        levels = self._filter(power).clamp_(min=_FLOOR).log10_()
        levels = F.pad(levels, (0, 0, 0, frames - len(levels)), value=float(np.log10(_FLOOR)))
        return levels.clamp_(min=levels.max() - 8).add_(4).div_(4)
