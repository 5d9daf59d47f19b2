"""Kaldi's filter bank, stacked to a low frame rate."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.fun_asr.config import BINS, FRAME_SAMPLES, FRAMES_PER_ROW, HOP_SAMPLES, STACKED_FRAMES
from stapes.models.mel import KaldiFilterBank
from stapes.ops.backend import Backend
from stapes.ops.devices import upload


class FilterBank:
    """Computes the encoder's input features from samples."""

    def __init__(self, ops: Backend) -> None:
        window = torch.hamming_window(FRAME_SAMPLES, periodic=False, dtype=torch.float32)
        self._levels = KaldiFilterBank(BINS, window, HOP_SAMPLES, ops)

    def __call__(self, samples: NDArray[np.float32]) -> Tensor:
        """The features of one clip, as [rows, STACKED_FRAMES * BINS]."""
        # Kaldi reads samples at the scale of 16-bit integers.
        levels = self._levels(samples * np.float32(32768))
        frame_indices = torch.arange(0, len(levels), FRAMES_PER_ROW)[:, None] + torch.arange(STACKED_FRAMES)
        frame_indices = (frame_indices - STACKED_FRAMES // 2).clamp(0, len(levels) - 1)
        return levels[upload(frame_indices, levels.device)].flatten(1)
