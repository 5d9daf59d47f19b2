"""Qwen3-ASR's encoder."""

from dataclasses import replace

import numpy as np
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
from stapes.ops.devices import CPU, indices

# A GPU pays for each kernel launch, so it convolves many chunks at once, which takes some 25 MB for each. A
# CPU takes one at a time, whose patches then stay in its cache.
_GPU_CHUNKS_PER_BATCH = 32


class Qwen3AsrEncoder:
    """Convolves each chunk, attends within blocks of chunks, and projects to the decoder's width."""

    def __init__(
        self, config: EncoderConfig, outputs: int, layout: Layout, checkpoint: Checkpoint, ops: Backend
    ) -> None:
        self._config = config
        self._chunks_per_batch = 1 if ops.device == CPU else _GPU_CHUNKS_PER_BATCH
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
        chunks: list[Tensor] = []  # of each clip, as [chunks, frames, bands]
        rows: list[int] = []  # of each chunk
        offsets = [0]
        for clip in clips:
            mel = self._log_mel.padded(clip.samples, MIN_SAMPLES)
            rows += (config.rows(len(chunk)) for chunk in mel.split(config.chunk_frames))
            for block in mel.split(config.block_chunks * config.chunk_frames):
                offsets.append(offsets[-1] + config.rows(len(block)))
            padded = F.pad(mel, (0, 0, 0, -len(mel) % config.chunk_frames))
            chunks.append(padded.unflatten(0, (-1, config.chunk_frames)))
        mels, size = torch.cat(chunks), self._chunks_per_batch
        x = torch.cat(
            [self._convolve(mels[i : i + size], rows[i : i + size]) for i in range(0, len(rows), size)]
        )
        positions = indices(np.concatenate([np.arange(count) for count in rows]), x.device)
        x = self._conv_out(x, self._positions.index_select(0, positions))
        bounds = torch.tensor(offsets)
        for layer in self._layers:
            x = layer.encode(x, bounds)
        return Encoded(self._proj2(self._proj1(x)))

    def _convolve(self, mels: Tensor, rows: list[int]) -> Tensor:
        """Convolve chunks into so many `rows` each, end to end, of channels * bands values."""
        x = mels[:, : FRAMES_PER_ROW * max(rows), :, None]  # No row reads a later frame.
        for convolution in self._convolutions:
            # The last axis, the channels, becomes [the kernel's band, the kernel's time, channels].
            patches = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(2, 3, 2).unfold(1, 3, 2).movedim(3, -1)
            x = convolution(patches.reshape(-1, 9 * x.shape[3])).unflatten(0, patches.shape[:3])
        kept = np.flatnonzero(np.arange(x.shape[1]) < np.array(rows)[:, None])
        return x.transpose(2, 3).flatten(2).flatten(0, 1).index_select(0, indices(kept, x.device))
