"""Whisper's encoder and decoder."""

import math
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.checkpoint import Checkpoint
from stapes.models.layers import LayerReader, WhisperLayer, WhisperStem, without_pauses
from stapes.models.model import AlignmentRequest, Batch, Encoded, SpanRequest, Spans
from stapes.models.prompt import Audio
from stapes.models.whisper.alignment import Aligner
from stapes.models.whisper.config import WhisperConfig
from stapes.models.whisper.constant_padding import (
    CONSTANTS_VERSION,
    REFERENCE_ROWS,
    ConstantPadding,
    measure_constants,
)
from stapes.models.whisper.folding import MIN_OWN_ROWS, ROW_SAMPLES, RowPlan
from stapes.ops.backend import Backend
from stapes.ops.cache import CacheShape, PagedCache, PagedKeys
from stapes.ops.devices import indices, upload
from stapes.ops.pages import PAGE_TOKENS, pages_for

# The large encoders magnify whatever noise their first layer adds to the padding's rows. Its two output
# projections cause most of what int8 costs them, and so stay in float32. The smaller encoders lose nothing
# there, and would be slowed much more.
_LARGE_ENCODER_LAYERS = 32


class _DecoderLayer(WhisperLayer):
    def __init__(self, read: LayerReader, name: str, inner: int, heads: int) -> None:
        super().__init__(read, name, inner, heads, many_rows=False)
        cross = f"{name}.encoder_attn"
        self.cross_q = read.linear(f"{cross}.q_proj", norm=f"{cross}_layer_norm", split="outputs")
        # The encoder's last norm is fused into each of its readers.
        self.cross_kv = read.linear(
            f"{cross}.k_proj", f"{cross}.v_proj", norm="encoder.layer_norm", many_rows=True, split="outputs"
        )
        self.cross_out_proj = read.linear(f"{cross}.out_proj", split="inputs")


class Whisper:
    """Whisper's forward passes. It is a `Model`, `CrossAttending` and `Padded`."""

    def __init__(self, config: WhisperConfig, checkpoint: Checkpoint, ops: Backend, aligner: Aligner) -> None:
        self._config = config
        self._ops = ops
        self._aligner = aligner
        read = LayerReader(checkpoint, ops, config.d_model, "model.", unbiased=("k_proj",))
        heads = config.decoder_attention_heads
        local_heads = ops.group.local_heads(heads, "attention heads of the decoder")
        self.cache_shape = CacheShape(
            config.decoder_layers, local_heads, config.d_model // heads, aligner.width
        )

        # The largest tensor first, while there is little else in memory.
        output = "model.decoder.embed_tokens.weight" if config.tie_word_embeddings else "proj_out.weight"
        self._lm_head = read.output(output, config.vocab_size, "decoder.layer_norm")
        self._embed_tokens = read.embedding("decoder.embed_tokens", config.vocab_size)
        self._embed_positions = read.embedding("decoder.embed_positions", config.max_target_positions)
        self._decoder = [
            _DecoderLayer(read, f"decoder.layers.{i}", config.decoder_ffn_dim, heads)
            for i in range(config.decoder_layers)
        ]

        self._stem = WhisperStem(read, "encoder.", config.num_mel_bins, config.max_source_positions)
        self._encoder = [
            WhisperLayer(
                read,
                f"encoder.layers.{i}",
                config.encoder_ffn_dim,
                config.encoder_attention_heads,
                quantised_outputs=i > 0 or config.encoder_layers < _LARGE_ENCODER_LAYERS,
            )
            for i in range(config.encoder_layers)
        ]
        self._head_size = config.d_model // config.encoder_attention_heads
        self._constant_padding: ConstantPadding | None = None
        self.max_constant_layers = config.encoder_layers if config.max_source_positions > MIN_OWN_ROWS else 0

    def use_constant_padding(self, speech: Audio, layers: int) -> None:
        reference = Audio(speech.samples[: REFERENCE_ROWS * ROW_SAMPLES].tobytes())

        def measure() -> dict[str, Tensor]:
            x = self._stem([reference], [np.arange(self._config.max_source_positions)])
            return measure_constants(x, self._encoder, layers, self._ops, self._head_size)

        self._constant_padding = None
        if layers:
            key = f"constant padding\n{CONSTANTS_VERSION} {layers} {self._config}"
            self._constant_padding = ConstantPadding(self._ops.constants(measure, key), layers)

    def encode(self, clips: list[Audio]) -> Encoded:
        return without_pauses(self.encode_in_layers(clips))

    def encode_in_layers(self, clips: list[Audio]) -> Generator[None, None, Encoded]:
        plans = [self._config.row_plan(len(clip.samples), clip.fold, clip.pauses) for clip in clips]
        if padding := self._constant_padding:
            own = yield from self._encode_own_rows(clips, plans, padding)
            x, biases = padding.add_stand_ins(own, plans)
        else:
            x = self._stem(clips, [plan.rows for plan in plans])
            biases = np.concatenate([plan.key_bias() for plan in plans])
        key_bias = upload(torch.from_numpy(biases), x.device)
        offsets = _offsets([plan.rows for plan in plans])
        for layer in self._encoder[padding.depth if padding else 0 :]:
            yield
            x = layer.encode(x, offsets, key_bias)
        return Encoded(x, key_bias)

    def _encode_own_rows(
        self, clips: list[Audio], plans: list[RowPlan], padding: ConstantPadding
    ) -> Generator[None, None, Tensor]:
        """Run the layers whose padding is constant. All rows of an unfolded clip are its own."""
        rows = [plan.rows[: plan.num_own] for plan in plans]
        x, offsets = self._stem(clips, rows), _offsets(rows)
        biases = np.concatenate([plan.key_bias()[: plan.num_own] for plan in plans])
        key_bias = upload(torch.from_numpy(biases), x.device)
        for index, layer in enumerate(self._encoder[: padding.depth]):
            yield
            q, k, v = layer.qkv(x).chunk(3, 1)
            shared = padding.keys(index, plans)
            attended = self._ops.shared_attention(q, k, v, offsets, key_bias, shared, self._head_size)
            x = layer.finish(x, attended)
        return x

    def store_audio(self, encoded: Encoded, slots: Tensor, cache: PagedCache) -> None:
        assert encoded.key_bias is not None
        cache.key_bias[slots] = encoded.key_bias
        for index, layer in enumerate(self._decoder):
            k, v = layer.cross_kv(encoded.rows).chunk(2, 1)
            self._ops.write_cache(k, v, slots, cache, index)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embed_tokens(tokens)

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        assert batch.cross_attn_keys is not None
        x = batch.inputs + self._embed_positions(batch.positions)
        x, queries = self._ops.decode(
            self._decode, x, cache, batch.slots, batch.self_attn_keys, batch.cross_attn_keys
        )
        self._aligner.store_queries(queries, batch.slots, cache)
        if not len(batch.scored_rows):
            return x.new_empty(0, self._config.vocab_size)
        return self._lm_head(x.index_select(0, batch.scored_rows))

    def _decode(
        self, x: Tensor, cache: PagedCache, slots: Tensor, self_keys: PagedKeys, cross_keys: PagedKeys
    ) -> tuple[Tensor, list[Tensor]]:
        """The last layer's output, and each layer's cross-attention queries."""
        ops, queries = self._ops, []
        for index, layer in enumerate(self._decoder):
            q, k, v = layer.qkv(x).chunk(3, 1)
            ops.write_cache(k, v, slots, cache, index)
            x = layer.out_proj(ops.paged_attention(q, self_keys, cache, index), x)
            queries.append(q := layer.cross_q(x))
            x = layer.cross_out_proj(ops.paged_attention(q, cross_keys, cache, index), x)
            x = layer.fc2(layer.fc1(x), x)
        return x, queries

    def listen(self, requests: list[SpanRequest], cache: PagedCache) -> Tensor:
        tables, lengths = zip(*map(self._pages_of_span, requests), strict=True)
        keys = PagedKeys(
            pages=indices([page for table in tables for page in table], cache.device),
            page_starts=indices([0, *accumulate(map(len, tables[:-1]))], cache.device),
            lengths=indices(lengths, cache.device),
            biased=True,
        )
        tokens = indices([request.token for request in requests], cache.device)
        x = self._embed_tokens(tokens) + self._embed_positions(torch.zeros_like(tokens))
        for index, layer in enumerate(self._decoder):
            # The first position attends to itself alone, so self-attention gives its own value.
            x = layer.out_proj(layer.qkv(x).chunk(3, 1)[2].contiguous(), x)
            x = layer.cross_out_proj(self._ops.paged_attention(layer.cross_q(x), keys, cache, index), x)
            x = layer.fc2(layer.fc1(x), x)
        return self._lm_head(x)

    def align(self, requests: list[AlignmentRequest], cache: PagedCache) -> list[Callable[[], Spans]]:
        return self._aligner.align(requests, cache)

    def _pages_of_span(self, request: SpanRequest) -> tuple[list[int], int]:
        """The whole pages that hold a span, then those of the padding, and their rows in all.

        Attention has learned to rest on the padding. Without it, a third of the languages come out wrong.
        """
        clip, (start, stop) = request.clip, request.span
        plan = self._config.row_plan(len(clip.samples), clip.fold, clip.pauses)
        # How many pages lie before each of these samples.
        start_at, stop_at, end_at = (
            np.searchsorted(plan.rows, np.array([start, stop, len(clip.samples)]) / ROW_SAMPLES) / PAGE_TOKENS
        ).tolist()
        num_pages = pages_for(len(plan.rows))
        # The page on which the audio ends counts as padding if most of the stand-ins are on it.
        middle_stand_in = min((plan.num_own + len(plan.rows)) // 2, len(plan.rows) - 1)
        padding = min(math.ceil(end_at), middle_stand_in // PAGE_TOKENS)
        stop_page = padding if stop == len(clip.samples) else min(max(round(stop_at), 1), padding)
        first_page = max(min(round(start_at), stop_page - 1), 0)
        pages = request.audio_pages[first_page:stop_page] + request.audio_pages[padding:num_pages]
        return pages, len(plan.rows) - (num_pages - len(pages)) * PAGE_TOKENS


def _offsets(rows: Sequence[NDArray[np.int64]]) -> Tensor:
    return torch.tensor([0, *accumulate(map(len, rows))])
