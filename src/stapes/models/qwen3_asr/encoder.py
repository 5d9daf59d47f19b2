"""Qwen3-ASR's encoder."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.layers import LayerReader, WhisperLayer, sinusoids
from stapes.models.mel import LogMel
from stapes.models.model import Encoded
from stapes.models.prompt import Audio
from stapes.models.qwen3_asr.config import FRAMES_PER_ROW, MIN_SAMPLES, EncoderConfig, Layout
from stapes.ops.backend import Backend


class Qwen3AsrEncoder:
    """Convolves each chunk, attends within blocks of chunks, and projects to the decoder's width."""

    def __init__(
        self, config: EncoderConfig, outputs: int, layout: Layout, checkpoint: Checkpoint, ops: Backend
    ) -> None:
        self._config = config
        read = LayerReader(checkpoint, ops, config.d_model, layout.tower, unbiased=("conv_out",))
        channels = config.downsample_hidden_size
        self._log_mel = LogMel(config.num_mel_bins, ops)
        self._convolutions = [
            read.convolution("conv2d1", channels, 1, 3, 3, keep_float32=True),
            read.convolution("conv2d2", channels, channels, 3, 3),
            read.convolution("conv2d3", channels, channels, 3, 3),
        ]
        self._conv_out = read.linear(
            "conv_out", inputs=channels * -(-config.num_mel_bins // FRAMES_PER_ROW), many_rows=True
        )
        self._positions = read.on_device(
            sinusoids(torch.arange(config.rows(config.chunk_frames)), config.d_model)
        )
        self._layers = [
            WhisperLayer(read, f"layers.{i}", config.encoder_ffn_dim, config.encoder_attention_heads)
            for i in range(config.encoder_layers)
        ]
        read = replace(read, prefix="")
        self._proj1 = read.linear(layout.projections[0], norm=f"{layout.tower}ln_post", gelu=True)
        self._proj2 = read.linear(layout.projections[1], outputs=outputs)

    def __call__(self, clips: list[Audio]) -> Encoded:
        config = self._config
        chunks: list[Tensor] = []
        offsets = [0]
        for clip in clips:
            mel = self._log_mel.padded(clip.samples, MIN_SAMPLES)
            for block in mel.split(config.block_chunks * config.chunk_frames):
                chunks += map(self._convolve, block.split(config.chunk_frames))
                offsets.append(offsets[-1] + config.rows(len(block)))
        x = self._conv_out(torch.cat(chunks), torch.cat([self._positions[: len(chunk)] for chunk in chunks]))
        bounds = torch.tensor(offsets)
        for layer in self._layers:
            x = layer.encode(x, bounds)
        return Encoded(self._proj2(self._proj1(x)))

    def _convolve(self, mel: Tensor) -> Tensor:
        """Convolve one chunk into [rows, channels * bands].

        A short chunk is padded with only the zeros that its rows read.
        """
        rows = self._config.rows(len(mel))
        padding = min(FRAMES_PER_ROW * rows, self._config.chunk_frames) - len(mel)
        x = F.pad(mel, (0, 0, 0, padding))[:, :, None]
        for convolution in self._convolutions:
            # [time, bands, channels] into [time, bands, the kernel's band, the kernel's time, channels].
            patches = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(0, 3, 2).permute(0, 1, 3, 4, 2)
            x = convolution(patches.reshape(-1, 9 * x.shape[2])).unflatten(0, patches.shape[:2])
        return x.transpose(1, 2).flatten(1)
