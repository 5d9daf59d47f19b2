"""Resemblyzer's speaker encoder: the voice model that stands by where CAM++ cannot be fetched."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from stapes.models.mel import mel_filters

# The shape of the published model and of its features.
_BINS, _WIDTH, _LAYERS = 40, 256, 3
_FFT_SAMPLES, _HOP_SAMPLES = 400, 160
# The model reads power, not decibels, and was trained on audio at -30 dBFS.
_TARGET_RMS = 10 ** (-30 / 20)


class Resemblyzer:
    """Computes one speaker embedding for each clip. It runs on the CPU, in plain PyTorch."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        weights = checkpoint["model_state"]
        self._lstm = torch.nn.LSTM(_BINS, _WIDTH, _LAYERS, batch_first=True, dtype=torch.float32)
        self._lstm.load_state_dict({name: weights[f"lstm.{name}"] for name in self._lstm.state_dict()})
        self._output = weights["linear.weight"], weights["linear.bias"]
        self._filters = mel_filters(_BINS)
        self._window = torch.hann_window(_FFT_SAMPLES, dtype=torch.float32)

    @torch.inference_mode()
    def __call__(self, clips: list[NDArray[np.float32]]) -> torch.Tensor:
        normalised = [torch.tensor(clip) * (_TARGET_RMS / max(float(clip.std()), 1e-9)) for clip in clips]
        samples = torch.nn.utils.rnn.pad_sequence(normalised, batch_first=True)
        spectrum = torch.stft(
            samples, _FFT_SAMPLES, _HOP_SAMPLES, window=self._window, pad_mode="constant", return_complex=True
        )
        power = spectrum.real.square() + spectrum.imag.square()
        states, _ = self._lstm((self._filters @ power).transpose(1, 2))
        last = states[range(len(clips)), [(len(clip) - 1) // _HOP_SAMPLES for clip in clips]]
        return F.normalize(F.linear(last, *self._output).relu())
