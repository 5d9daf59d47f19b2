"""Qwen2-Audio's encoder. It masks its padding, so only the rows that hold audio are computed."""

from itertools import accumulate

import numpy as np
import torch

from stapes.models.checkpoint import Checkpoint
from stapes.models.layers import LayerReader, WhisperLayer, WhisperStem
from stapes.models.model import Encoded
from stapes.models.prompt import Audio
from stapes.models.qwen2_audio.config import EncoderConfig, encoder_rows
from stapes.ops.backend import Backend


class Qwen2AudioEncoder:
    """Whisper's encoder, followed by pooling in pairs and a projection to the decoder's width."""

    def __init__(self, config: EncoderConfig, outputs: int, checkpoint: Checkpoint, ops: Backend) -> None:
        read = LayerReader(checkpoint, ops, config.d_model, "", unbiased=("k_proj",))
        self._stem = WhisperStem(read, "audio_tower.", config.num_mel_bins, config.max_source_positions)
        self._layers = [
            WhisperLayer(
                read, f"audio_tower.layers.{i}", config.encoder_ffn_dim, config.encoder_attention_heads
            )
            for i in range(config.encoder_layers)
        ]
        self._project = read.linear(
            "multi_modal_projector.linear", outputs=outputs, norm="audio_tower.layer_norm"
        )

    def __call__(self, clips: list[Audio]) -> Encoded:
        rows = [encoder_rows(len(clip.samples)) for clip in clips]
        x = self._stem(clips, [np.arange(count) for count in rows])
        offsets = torch.tensor([0, *accumulate(rows)])
        for layer in self._layers:
            x = layer.encode(x, offsets)
        pooled = [(clip_rows[0:-1:2] + clip_rows[1::2]) / 2 for clip_rows in x.split(rows)]
        return Encoded(self._project(torch.cat(pooled)))
