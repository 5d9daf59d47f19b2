"""Parakeet's log-mel features."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.mel import PowerSpectrum, mel_filters
from stapes.models.parakeet.config import HOP_SAMPLES, MIN_SAMPLES
from stapes.ops.backend import Backend, LinearWeights
from stapes.ops.devices import indices, upload, upload_padded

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

    def __call__(self, clips: Sequence[NDArray[np.float32]]) -> tuple[Tensor, list[int]]:
        """The clips' [frames, bins] end to end, and how many frames each has.

        Each bin is normalised over its clip.
        """
        device, lengths = self._device, [len(clip) for clip in clips]
        counts = [max(length, MIN_SAMPLES) // HOP_SAMPLES for length in lengths]
        samples = upload_padded(clips, max(*lengths, MIN_SAMPLES), device)
        samples[:, 1:] -= _PREEMPHASIS * samples[:, :-1]
        samples = F.pad(samples, [_FFT_SAMPLES // 2] * 2)
        # The padding stays silent, though its first sample has one before it.
        samples.scatter_(1, indices(lengths, device)[:, None] + _FFT_SAMPLES // 2, 0)
        power = self._power(samples.unfold(1, _FFT_SAMPLES, HOP_SAMPLES)[:, : max(counts)])
        levels = self._filter(power.flatten(0, 1)).add_(_LOG_GUARD).log_().unflatten(0, power.shape[:2])

        is_frame = np.arange(max(counts)) < np.array(counts)[:, None]
        is_padding = upload(torch.from_numpy(~is_frame), device)[:, :, None]
        sizes = indices(counts, device)[:, None, None]
        # In float64, the order in which threads sum is lost in the rounding.
        wide = levels.double().masked_fill_(is_padding, 0)
        mean = wide.sum(1, keepdim=True) / sizes
        squares = wide.sub_(mean).masked_fill_(is_padding, 0).square_().sum(1, keepdim=True)
        levels.sub_(mean.float()).div_((squares / (sizes - 1)).sqrt_().float() + _DEVIATION_GUARD)
        return levels.flatten(0, 1).index_select(0, indices(np.flatnonzero(is_frame), device)), counts
