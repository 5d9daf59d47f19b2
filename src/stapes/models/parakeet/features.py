"""Parakeet's log-mel features."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.mel import PowerSpectrum, mel_filters
from stapes.models.parakeet.config import HOP_SAMPLES, MIN_SAMPLES
from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import upload

# These are NeMo's own values, which the weights were trained on.
_FFT_SAMPLES, _WINDOW_SAMPLES = 512, 400
_PREEMPHASIS = 0.97
_LOG_GUARD = 2.0**-24
_DEVIATION_GUARD = 1e-5


class Features:
    def __init__(self, bins: int, ops: Backend) -> None:
        self._device = ops.device
        window = torch.hann_window(_WINDOW_SAMPLES, periodic=False, dtype=torch.float32)
        self._power = PowerSpectrum(
            F.pad(window, [(_FFT_SAMPLES - _WINDOW_SAMPLES) // 2] * 2), _FFT_SAMPLES, ops
        )
        self._filter = ops.linear(lambda: LinearWeights(mel_filters(bins, _FFT_SAMPLES), keep_float32=True))

    def __call__(self, samples: NDArray[np.float32]) -> Tensor:
        """[frames, bins], with each bin normalised over the clip."""
        length, margin = max(len(samples), MIN_SAMPLES), _FFT_SAMPLES // 2
        padded = np.zeros(length + 2 * margin, np.float32)
        emphasised = padded[margin : margin + len(samples)]
        emphasised[:] = samples
        emphasised[1:] -= np.float32(_PREEMPHASIS) * samples[:-1]
        frames = upload(torch.from_numpy(padded), self._device).unfold(0, _FFT_SAMPLES, HOP_SAMPLES)
        levels = self._filter(self._power(frames[: length // HOP_SAMPLES])).add_(_LOG_GUARD).log_()
        # In float64, the order in which threads sum is lost in the rounding.
        wide = levels.double()
        mean = wide.mean(0)
        deviation = (wide.sub_(mean).square_().sum(0) / (len(levels) - 1)).sqrt_()
        return levels.sub_(mean.float()).div_(deviation.float() + _DEVIATION_GUARD)
