"""Parakeet's two kinds of output layers, each with the encoder before it."""

from collections.abc import Generator, Sequence
from functools import partial

import torch
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.layers import LayerReader, without_pauses
from stapes.models.parakeet.alignment import AlignmentHeads
from stapes.models.parakeet.config import CtcConfig, EncoderConfig, TdtConfig
from stapes.models.parakeet.encoder import FastConformer, projection
from stapes.models.prompt import Audio
from stapes.models.transducer import Encoded
from stapes.ops.backend import Backend, LinearWeights


class ParakeetCtc:
    """A `CtcModel`."""

    def __init__(
        self, encoder: EncoderConfig, config: CtcConfig, checkpoint: Checkpoint, ops: Backend
    ) -> None:
        self.blank = config.pad_token_id
        self._encoder = FastConformer(encoder, checkpoint, ops)
        read = LayerReader(checkpoint, ops, encoder.hidden_size, "")
        self._head = projection(read, "ctc_head", (config.vocab_size, encoder.hidden_size, 1))

    def encode(self, clips: Sequence[Audio]) -> Encoded:
        return without_pauses(self.encode_in_layers(clips))

    def encode_in_layers(self, clips: Sequence[Audio]) -> Generator[None, None, Encoded]:
        rows, _ = yield from self._encoder.in_layers(clips)
        return Encoded(self._head(rows))


class ParakeetTdt:
    """A `TdtModel`. A state is the LSTM's projected output, and then each layer's hidden state and cell."""

    def __init__(
        self,
        encoder: EncoderConfig,
        config: TdtConfig,
        checkpoint: Checkpoint,
        ops: Backend,
        alignment: AlignmentHeads | None,
    ) -> None:
        self.blank, self.vocab_size = config.blank_token_id, config.vocab_size
        self.durations, self.max_symbols = config.durations, config.max_symbols_per_step
        self.row_size = width = config.decoder_hidden_size
        self.state_size = width * (1 + 2 * config.num_decoder_layers)
        self._ops = ops
        self._encoder = FastConformer(encoder, checkpoint, ops, alignment)
        read = LayerReader(checkpoint, ops, width, "")
        self._project_rows = projection(read, "encoder_projector", (width, encoder.hidden_size))
        self._embed = read.embedding("decoder.embedding", config.vocab_size)
        # The inputs and the hidden state differ in size, so each has a layer and an int8 scale of its own.
        self._lstm = [
            [
                ops.linear(partial(_gates, read, f"{part}_l{index}"), repr(("lstm", part, index, width)))
                for part in ("ih", "hh")
            ]
            for index in range(config.num_decoder_layers)
        ]
        self._project_state = projection(read, "decoder.decoder_projector", (width, width), many_rows=False)
        self._head = projection(
            read, "joint.head", (config.vocab_size + len(self.durations), width), many_rows=False
        )

    def encode(self, clips: Sequence[Audio]) -> Encoded:
        return without_pauses(self.encode_in_layers(clips))

    def encode_in_layers(self, clips: Sequence[Audio]) -> Generator[None, None, Encoded]:
        rows, shifts = yield from self._encoder.in_layers(clips)
        return Encoded(self._project_rows(rows), shifts)

    def predict(self, tokens: Tensor, states: Tensor) -> Tensor:
        _, *before = states.split(self.row_size, 1)
        x, after = self._embed(tokens), []
        for (from_input, from_hidden), hidden, cell in zip(
            self._lstm, before[::2], before[1::2], strict=True
        ):
            after.append(self._ops.lstm_cell(from_input(x, from_hidden(hidden)), cell))
            x = after[-1][:, : self.row_size]
        return torch.cat([self._project_state(x), *after], 1)

    def join(self, rows: Tensor, states: Tensor) -> Tensor:
        return self._head((rows + states[:, : self.row_size]).relu_())


def _gates(read: LayerReader, name: str) -> LinearWeights:
    weight = read.get(f"decoder.lstm.weight_{name}", 4 * read.width, read.width)
    return LinearWeights(weight, read.get(f"decoder.lstm.bias_{name}", 4 * read.width).float())
