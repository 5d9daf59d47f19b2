"""Voice activity detection: Silero's detector, run from its published weights without PyTorch."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import load_file

from stapes.audio.recording import FRAME_SAMPLES, Samples, read_samples, stored_samples
from stapes.errors import StartupError
from stapes.utils.native import chosen_kernels

if TYPE_CHECKING:
    from stapes._native import Kernels


# Each frame comes with this many of the samples before it.
CONTEXT_SAMPLES = 64
# The shape of Silero's network.
_FFT_SAMPLES, _FFT_HOP = 256, 128
_STRIDES = (1, 2, 2, 1)
_HIDDEN_SIZE = 128

# Frames that are scored at a time, about 16 s. Larger blocks take more memory and fewer calls.
_BLOCK_FRAMES = 512
# The detector misses quiet speech, so each frame is scaled until the peak within LEVEL_FRAMES (two seconds)
# on either side lies between the _TARGET_PEAKS.
LEVEL_FRAMES = 62
_TARGET_PEAKS = (0.25, 1.0)
_MIN_PEAK = 1e-4  # Three steps of 16-bit audio. A quieter peak is not raised in full.


class _Linear:
    """A linear layer on the single-threaded native kernel, or on NumPy without it."""

    def __init__(self, weight: Samples, bias: Samples, kernels: "Kernels | None") -> None:
        self.kernels = kernels
        self._bias = bias
        self.weight = weight
        if kernels is not None:
            padded = np.pad(weight, ((0, -len(weight) % kernels.float_panel), (0, 0)))
            self.weight = padded.reshape(-1, kernels.float_panel, weight.shape[1]).swapaxes(1, 2).flatten()

    def __call__(self, x: Samples) -> Samples:
        if self.kernels is None:
            return x @ self.weight.T + self._bias
        out = np.empty((len(x), len(self._bias)), np.float32)
        self.kernels.serial_float_linear(np.ascontiguousarray(x), self.weight, (self._bias, None, None), out)
        return out


class Silero:
    """The network. Several threads may use it at once, each with a state of its own."""

    def __init__(self, kernels: "Kernels | None") -> None:
        weights = load_file(_weights_path())

        def linear(name: str) -> _Linear:
            weight = weights[f"{name}.weight"]
            return _Linear(weight.swapaxes(1, 2).reshape(len(weight), -1), weights[f"{name}.bias"], kernels)

        basis = weights["stft_conv.weight"][:, 0]
        self._fourier = _Linear(basis, np.zeros(len(basis), np.float32), kernels)
        self._convolutions = [linear(f"conv{i + 1}") for i in range(len(_STRIDES))]
        bias = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        self._gates = _Linear(weights["lstm_cell.weight_ih"], bias, kernels)
        self._recurrent = _Linear(weights["lstm_cell.weight_hh"], np.zeros_like(bias), kernels)
        self._output = linear("final_conv")

    @staticmethod
    def new_state() -> Samples:
        return np.zeros((2, _HIDDEN_SIZE), np.float32)

    def __call__(self, frames: Samples, state: Samples) -> Samples:
        """The probability of speech in each of the consecutive frames. `state` is carried forward."""
        assert frames.shape[1] == CONTEXT_SAMPLES + FRAME_SAMPLES
        padded = np.pad(frames, ((0, 0), (0, CONTEXT_SAMPLES)), "reflect")
        columns = sliding_window_view(padded, _FFT_SAMPLES, axis=1)[:, ::_FFT_HOP]
        parts = np.square(self._fourier(columns.reshape(-1, _FFT_SAMPLES))).reshape(*columns.shape[:2], 2, -1)
        x = np.sqrt(parts[:, :, 0] + parts[:, :, 1])
        for convolution, stride in zip(self._convolutions, _STRIDES, strict=True):
            neighbours = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (0, 0))), 3, axis=1)[:, ::stride]
            rows = neighbours.swapaxes(2, 3).reshape(-1, 3 * x.shape[2])
            x = np.maximum(convolution(rows), 0).reshape(*neighbours.shape[:2], -1)
        hidden = self._lstm(self._gates(x[:, 0]), state)
        return _sigmoid(self._output(np.maximum(hidden, 0))[:, 0])

    def _lstm(self, gates: Samples, state: Samples) -> Samples:
        out = np.empty((len(gates), _HIDDEN_SIZE), np.float32)
        if (kernels := self._recurrent.kernels) is not None:
            kernels.lstm(gates, self._recurrent.weight, state, out)
            return out
        for step, inputs in enumerate(gates):
            summed = inputs + self._recurrent(state[:1])
            input_gate, forget_gate, candidate, output_gate = summed.reshape(4, -1)
            state[1] = _sigmoid(forget_gate) * state[1] + _sigmoid(input_gate) * np.tanh(candidate)
            out[step] = state[0] = _sigmoid(output_gate) * np.tanh(state[1])
        return out


def _sigmoid(x: Samples) -> Samples:
    return np.asarray((np.tanh(x / 2) + 1) / 2, np.float32)


def _weights_path() -> Path:
    # Importing the package would import PyTorch and set its thread count to 1.
    package = find_spec("silero_vad")
    if package is not None and package.origin is not None:
        path = Path(package.origin).parent / "data" / "silero_vad_16k.safetensors"
        if path.is_file():
            return path
    raise StartupError("the speech detector's weights are missing; run `pip install --upgrade silero-vad`")


@cache
def load_silero() -> Silero:
    """The detector that the whole process shares."""
    return Silero(chosen_kernels())


def detect_speech(store: Samples | IO[bytes], channels: int = 1) -> NDArray[np.uint8]:
    """Compute `Recording.speech` for stored samples, reading one block at a time."""
    silero = load_silero()
    length = stored_samples(store) // channels
    speech = np.empty((channels, -(-length // FRAME_SAMPLES)), np.uint8)
    states = [silero.new_state() for _ in range(channels)]
    for first in range(0, speech.shape[1], _BLOCK_FRAMES):
        last = min(first + _BLOCK_FRAMES, speech.shape[1])
        start = (first - LEVEL_FRAMES) * FRAME_SAMPLES - CONTEXT_SAMPLES
        stop = (last + LEVEL_FRAMES) * FRAME_SAMPLES
        block = read_samples(store, max(start, 0) * channels, min(stop, length) * channels)
        for channel, state in enumerate(states):
            samples = np.pad(block[channel::channels], (max(-start, 0), max(stop - length, 0)))
            frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
            peaks = sliding_window_view(np.abs(frames).max(1), 2 * LEVEL_FRAMES + 1).max(1)
            speech[channel, first:last] = speech_at_level(frames[LEVEL_FRAMES:-LEVEL_FRAMES], peaks, state)
    return speech


def speech_at_level(frames: Samples, peaks: Samples, state: Samples) -> Samples:
    """Score frames after normalising their level. `peaks` are those of the audio around each frame.

    The probabilities are in 255ths.
    """
    peaks = np.maximum(peaks, _MIN_PEAK)
    return (load_silero()(frames * (peaks.clip(*_TARGET_PEAKS) / peaks)[:, None], state) * 255).round()


def warm_up() -> None:
    """Load the detector and score one block, which takes as much memory as any recording will."""
    detect_speech(np.zeros(_BLOCK_FRAMES * FRAME_SAMPLES, np.float32))
