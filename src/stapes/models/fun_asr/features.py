"""Kaldi's filter bank, stacked to a low frame rate. There is no dither, so that results repeat."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.fun_asr.config import BINS, FRAME_SAMPLES, FRAMES_PER_ROW, HOP_SAMPLES, STACKED_FRAMES
from stapes.models.mel import PowerSpectrum
from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import upload

# Kaldi's defaults, which FunASR uses.
_FFT_SAMPLES = 512
_MIN_HERTZ, _NYQUIST = 20, 8000
_PRE_EMPHASIS = 0.97


def _filters() -> Tensor:
    """Triangles that are straight on the mel scale."""
    mels = np.log1p(np.linspace(0, _NYQUIST, _FFT_SAMPLES // 2 + 1) / 700)
    corners, step = np.linspace(np.log1p(_MIN_HERTZ / 700), mels[-1], BINS + 2, retstep=True)
    return torch.from_numpy((1 - np.abs(mels - corners[1:-1, None]) / step).clip(min=0)).float()


class FilterBank:
    """Computes the encoder's input features from samples."""

    def __init__(self, ops: Backend) -> None:
        self._device = ops.device
        window = torch.hamming_window(FRAME_SAMPLES, periodic=False, dtype=torch.float32)
        self._power = PowerSpectrum(window, _FFT_SAMPLES, ops)
        self._filter = ops.linear(lambda: LinearWeights(_filters(), keep_float32=True))

    def __call__(self, samples: NDArray[np.float32]) -> Tensor:
        """The features of one clip, as [rows, STACKED_FRAMES * BINS]."""
        # Kaldi reads samples at the scale of 16-bit integers.
        padded = F.pad(torch.from_numpy(samples * 32768), (0, max(FRAME_SAMPLES - len(samples), 0)))
        frames = upload(padded, self._device).unfold(0, FRAME_SAMPLES, HOP_SAMPLES)
        frames = frames - frames.mean(1, keepdim=True)
        frames = frames - _PRE_EMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        levels = self._filter(self._power(frames)).clamp_(min=torch.finfo().eps).log_()
        frame_indices = torch.arange(0, len(levels), FRAMES_PER_ROW)[:, None] + torch.arange(STACKED_FRAMES)
        frame_indices = (frame_indices - STACKED_FRAMES // 2).clamp(0, len(levels) - 1)
        return levels[upload(frame_indices, levels.device)].flatten(1)
