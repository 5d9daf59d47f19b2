"""Log-mel features: Whisper's, which the Qwen models use too, and Kaldi's."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import CPU, upload, upload_padded

# These are Whisper's own values, which its weights were trained on.
_FFT_SAMPLES, _HOP_SAMPLES = 400, 160
_NYQUIST = 8000.0
_FLOOR = 1e-10
_DYNAMIC_RANGE = 8  # in powers of ten below the clip's peak, which is 80 dB
# Kaldi's defaults.
_KALDI_FFT_SAMPLES, _KALDI_MIN_HERTZ, _PRE_EMPHASIS = 512, 20, 0.97


def mel_filters(bins: int, fft_samples: int = _FFT_SAMPLES) -> Tensor:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz (15 mels), then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_NYQUIST / 1000) / log_step, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    frequencies = np.linspace(0, _NYQUIST, fft_samples // 2 + 1)
    triangles = np.minimum((frequencies - low) / (peak - low), (high - frequencies) / (high - peak))
    return torch.from_numpy(triangles.clip(min=0) * 2 / (high - low)).float()


class PowerSpectrum:
    """The power at each frequency of frames, which are multiplied by `window` and padded to `fft_samples`."""

    def __init__(self, window: Tensor, fft_samples: int, ops: Backend) -> None:
        self._window, self._fft_samples = window, fft_samples
        # A GPU plans an FFT anew for each number of frames, which takes longer than a plain product.
        self._fourier = None
        if ops.device != CPU:
            basis = torch.view_as_real(torch.fft.rfft(window.double().diag(), fft_samples)).flatten(1).T
            self._fourier = ops.linear(lambda: LinearWeights(basis.float(), keep_float32=True))

    def __call__(self, frames: Tensor) -> Tensor:
        if self._fourier is None:
            spectrum = torch.view_as_real(torch.fft.rfft(frames * self._window, self._fft_samples))
        else:
            spectrum = self._fourier(frames.reshape(-1, frames.shape[-1])).view(*frames.shape[:-1], -1, 2)
        real, imaginary = spectrum.unbind(-1)
        return real * real + imaginary * imaginary


class LogMel:
    """Computes log-mel spectrograms on the back end's device."""

    def __init__(self, bins: int, ops: Backend) -> None:
        self._device = ops.device
        self._power = PowerSpectrum(torch.hann_window(_FFT_SAMPLES, dtype=torch.float32), _FFT_SAMPLES, ops)
        self._filter = ops.linear(lambda: LinearWeights(mel_filters(bins), keep_float32=True))

    def padded(self, samples: NDArray[np.float32], length: int) -> Tensor:
        """[frames, bins] for one clip, padded with zeros if it has fewer than `length` samples."""
        return self.batch([samples], max(length, len(samples)))[0]

    def batch(self, clips: Sequence[NDArray[np.float32]], length: int) -> Tensor:
        """[clips, frames, bins] for clips that are each padded with zeros to `length` samples."""
        frames = length // _HOP_SAMPLES
        # Later frames hold only padding, so they need no transform.
        transformed = min(max(map(len, clips)) + 2 * _FFT_SAMPLES, length)
        samples = upload_padded(clips, transformed, self._device)
        centred = F.pad(samples, (_FFT_SAMPLES // 2, _FFT_SAMPLES // 2), "reflect")
        power = self._power(centred.unfold(1, _FFT_SAMPLES, _HOP_SAMPLES)[:, :frames])
        levels = self._filter(power.flatten(0, 1)).clamp_(min=_FLOOR).log10_().unflatten(0, power.shape[:2])
        levels = F.pad(levels, (0, 0, 0, frames - levels.shape[1]), value=float(np.log10(_FLOOR)))
        return levels.clamp_(min=levels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE).add_(4).div_(4)


class KaldiFilterBank:
    """Computes Kaldi's log-mel features. There is no dither, so that results repeat."""

    def __init__(self, bins: int, window: Tensor, hop_samples: int, ops: Backend) -> None:
        self._device, self._frame_samples, self._hop_samples = ops.device, len(window), hop_samples
        self._power = PowerSpectrum(window, _KALDI_FFT_SAMPLES, ops)
        # Triangles that are straight on the mel scale.
        mels = np.log1p(np.linspace(0, _NYQUIST, _KALDI_FFT_SAMPLES // 2 + 1) / 700)
        corners, step = np.linspace(np.log1p(_KALDI_MIN_HERTZ / 700), mels[-1], bins + 2, retstep=True)
        filters = torch.from_numpy((1 - np.abs(mels - corners[1:-1, None]) / step).clip(min=0)).float()
        self._filter = ops.linear(lambda: LinearWeights(filters, keep_float32=True))

    def __call__(self, samples: NDArray[np.float32]) -> Tensor:
        """[frames, bins] for one clip, which is padded if it is shorter than a frame."""
        padded = F.pad(torch.tensor(samples), (0, max(self._frame_samples - len(samples), 0)))
        frames = upload(padded, self._device).unfold(0, self._frame_samples, self._hop_samples)
        frames = frames - frames.mean(1, keepdim=True)
        frames = frames - _PRE_EMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        return self._filter(self._power(frames)).clamp_(min=torch.finfo().eps).log_()
