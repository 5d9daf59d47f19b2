"""Token times for Whisper, from the alignment heads' cross-attention.

Whisper's own method gives every moment to some token, and so stretches words over pauses, music and speech
that was left out. Here a token gets only the audio that it attends to, and the rest belongs to none.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.model import AlignmentRequest, Spans
from stapes.models.whisper.config import WhisperConfig
from stapes.models.whisper.folding import ROW_SAMPLES
from stapes.ops.backend import Backend
from stapes.ops.cache import KEYS, PagedCache
from stapes.ops.devices import CPU, Download, indices
from stapes.ops.pages import pages_for

# The three prompt tokens before the text help to tell what all tokens attend to, even in a short text.
_PROMPT_ROWS = 3
# Attention rests on a few rows in pauses, whatever the token. So this quantile of each row's attention, over
# the tokens, is taken off.
_RESTING_QUANTILE = 0.25
# A row of 20 ms counts for a token if it gets more than this share of the token's attention. More makes words
# start late, and less makes them start in the pause before. It was set on one meeting with whisper-base.
_MIN_SHARE = 0.025
_SHARE_FLOOR = 1e-4  # bounds what one row can count against a token
# A GPU pays for each kernel launch, so it aligns several heads and sequences at once. A CPU takes one of each
# at a time, whose matrices then stay in its cache.
_GPU_HEADS_PER_BATCH = 16
# The values in one tensor of a batch. About three such are held at once: some 400 MB in all.
_GPU_BATCH_VALUES = 32 << 20


def alignment_heads(config: WhisperConfig, listed: Any) -> list[tuple[int, int]]:
    """The (layer, head) pairs to align with: those that are `listed` in the generation config.

    A checkpoint that lists none, or lists its teacher's, gets all heads of the decoder's upper half.
    """
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    all_heads = [(layer, head) for layer in range(layers) for head in range(heads)]
    pairs = listed if isinstance(listed, list) else []
    if pairs and all(isinstance(pair, list) and tuple(pair) in all_heads for pair in pairs):
        return [pair for pair in all_heads if list(pair) in pairs]
    return all_heads[layers // 2 * heads :]


class Aligner:
    """Finds token times from the alignment heads' cross-attention.

    The heads' queries are kept in the cache as they are computed, which saves a second decoder pass.
    """

    def __init__(self, heads: Sequence[tuple[int, int]], config: WhisperConfig, ops: Backend) -> None:
        self._config = config
        self._group = ops.group
        local_heads = range(config.decoder_attention_heads)[ops.group.shard(config.decoder_attention_heads)]
        self._heads = [(layer, local_heads.index(head)) for layer, head in heads if head in local_heads]
        self._heads_per_batch = 1 if ops.device == CPU else min(len(heads), _GPU_HEADS_PER_BATCH)
        self._max_batch_values = 0 if ops.device == CPU else _GPU_BATCH_VALUES
        self._head_size = config.d_model // config.decoder_attention_heads
        self._layers = sorted({layer for layer, _ in self._heads})
        offsets = [self._layers.index(layer) * len(local_heads) + head for layer, head in self._heads]
        columns = [
            offset * self._head_size + column for offset in offsets for column in range(self._head_size)
        ]
        self._columns = torch.tensor(columns, dtype=torch.int64).to(ops.device)
        self.width = len(columns)

    def store_queries(self, queries: list[Tensor], slots: Tensor, cache: PagedCache) -> None:
        """Store the alignment heads' part of `queries`, the cross-attention queries of every layer."""
        if self._heads:
            side_by_side = torch.cat([queries[layer] for layer in self._layers], 1)
            cache.queries.index_copy_(0, slots, side_by_side.index_select(1, self._columns).float())

    def align(self, requests: list[AlignmentRequest], cache: PagedCache) -> list[Callable[[], Spans]]:
        """Start aligning the sequences. See `CrossAttending.align`."""
        results: dict[int, Callable[[], Spans]] = {}
        for batch in self._batches(requests):
            attention = self._attention([requests[index] for index in batch], cache)
            download = Download([self._group.all_reduce(attention)], cache.device)
            for position, index in enumerate(batch):
                results[index] = partial(_token_spans, download, position, requests[index])
        return [results[index] for index in range(len(requests))]

    def _batches(self, requests: list[AlignmentRequest]) -> list[list[int]]:
        """Group sequences of similar length, since each is padded to the longest of its batch."""
        batches: list[list[int]] = []
        tokens = 0
        for index in sorted(range(len(requests)), key=lambda index: _audio_rows(requests[index])):
            sequence = requests[index]
            tokens = max(tokens, sequence.count)
            # A head's keys count as well, as a row for each value of a key.
            size = self._heads_per_batch * (tokens + self._head_size) * _audio_rows(sequence)
            if batches and (len(batches[-1]) + 1) * size <= self._max_batch_values:
                batches[-1].append(index)
            else:
                batches.append([index])
                tokens = sequence.count
        return batches

    def _attention(self, requests: list[AlignmentRequest], cache: PagedCache) -> Tensor:
        """Sum the heads' attention, as [sequences, tokens, rows].

        Padding comes before a sequence's tokens, and after its rows.
        """
        device = cache.device
        slots = [sequence.slots[-sequence.count - _PROMPT_ROWS :] for sequence in requests]
        row_counts = [*map(_audio_rows, requests)]
        tokens, rows = max(map(len, slots)), max(row_counts)
        # Which key stands for each row. Those of a folded pause share theirs.
        key_of_row = np.zeros((len(requests), rows), np.int64)
        for keys_of_clip, sequence, count in zip(key_of_row, requests, row_counts, strict=True):
            clip = sequence.clip
            plan = self._config.row_plan(len(clip.samples), clip.fold, clip.pauses)
            keys_of_clip[:count] = plan.index_of_rows()[:count]
        width = pages_for(int(key_of_row.max()) + 1)
        spread = indices(key_of_row, device)[:, None]
        # A shorter sequence is padded by repeating its own pages and its first slot.
        pages = indices([(sequence.audio_pages * width)[:width] for sequence in requests], device).flatten()
        padded_slots = [row[:1] * (tokens - len(row)) + row for row in slots]
        is_past_end = torch.arange(rows, device=device) >= indices(row_counts, device)[:, None, None]

        stored = cache.queries[indices(padded_slots, device)]
        queries = stored.view(len(requests), tokens, len(self._heads), self._head_size).permute(2, 0, 1, 3)
        queries = queries * self._head_size**-0.5
        attention = stored.new_zeros(len(requests), tokens, rows)
        for first in range(0, len(self._heads), self._heads_per_batch):
            heads = slice(first, first + self._heads_per_batch)
            keys = torch.stack(
                [cache.read(layer, KEYS, pages, slice(head, head + 1)) for layer, head in self._heads[heads]]
            )
            weights = queries[heads] @ keys.reshape(len(keys), len(requests), -1, self._head_size).float().mT
            weights = weights.gather(3, spread.expand(*weights.shape[:3], rows))
            attention += weights.masked_fill_(is_past_end, -torch.inf).softmax(3).sum(0)
        return attention


def _audio_rows(request: AlignmentRequest) -> int:
    return -(-len(request.clip.samples) // ROW_SAMPLES)


def _token_spans(download: Download, position: int, request: AlignmentRequest) -> Spans:
    """Wait for one sequence's attention, and return the samples at which each token starts and ends."""
    num_tokens = min(request.count + _PROMPT_ROWS, len(request.slots))
    attention = download.wait()[0].numpy()[position, -num_tokens:, : _audio_rows(request)]
    # The last token is mostly the stop token, which attends to no place in particular.
    rows = best_spans(_scores(attention)[-request.count : -1])
    end = rows[-1][1] if rows else 0
    samples = np.minimum(np.array([*rows, (end, end)]) * ROW_SAMPLES, len(request.clip.samples))
    return [(start, stop) for start, stop in samples.tolist()]


def _scores(attention: NDArray[np.float32]) -> NDArray[np.float32]:
    """Score each row for each token. A score is above 0 where the token is likelier than a pause."""
    rank = int(_RESTING_QUANTILE * (len(attention) - 1))
    own = np.maximum(attention - np.partition(attention, rank, axis=0)[rank], 0)
    padded = np.pad(own, ((0, 0), (1, 1)), "edge")
    smooth = padded[:, :-2] + own + padded[:, 2:]
    shares = smooth / np.maximum(smooth.sum(1, keepdims=True), np.finfo(np.float32).tiny)
    return np.asarray(np.log((shares + _SHARE_FLOOR) / _MIN_SHARE))


def best_spans(scores: NDArray[np.float32]) -> Spans:
    """Give each token a run of rows, in order, so that the sum of their scores is highest.

    Rows between two runs count for nothing. A run has at least one row, but may share its last with the next
    run, which then gets it. So there is a result even for more tokens than rows.
    """
    sums = scores.cumsum(1, dtype=np.float64)
    starting = scores - sums  # becomes: the best total if the token starts at a row, less its sum so far
    ending = np.empty_like(sums)  # the best total if the token ends at a row
    for token in range(len(scores)):
        if token:
            starting[token] += np.maximum.accumulate(ending[token - 1])
        ending[token] = sums[token] + np.maximum.accumulate(starting[token])
    spans, next_start = [], scores.shape[1]
    for token in reversed(range(len(scores))):
        last = int(ending[token, : next_start + 1].argmax())
        start = int(starting[token, : last + 1].argmax())
        spans.append((start, min(last + 1, next_start)))
        next_start = start
    return spans[::-1]
