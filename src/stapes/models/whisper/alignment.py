"""Token times for Whisper, by dynamic time warping over the alignment heads' cross-attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.model import AlignmentRequest
from stapes.models.whisper.config import ROW_SAMPLES, WhisperConfig
from stapes.ops.backend import Backend
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU, Download, indices
from stapes.ops.pages import PAGE_TOKENS, pages_for

# As in Whisper's own method, attention is normalised over the text's tokens and the three prompt tokens
# before them.
_PROMPT_ROWS = 3
_SMOOTHING_MARGIN = 3  # on each side of a median of seven
# The path ends this many rows (1.5 s) after the furthest that the tokens attend to. Forced on to the end
# of the clip, it would spread the words over any speech that the decoder left out.
_ROWS_PAST_LAST_PEAK = 75
# A GPU pays for each kernel launch, so it aligns several heads and sequences at once. A CPU takes one of each
# at a time, whose matrices then stay in its cache.
_GPU_HEADS_PER_BATCH = 16
# The values in one tensor of a batch. The median filter holds about twelve such: some 400 MB in all.
_GPU_BATCH_VALUES = 8 << 20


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

    def align(self, requests: list[AlignmentRequest], cache: PagedCache) -> list[Callable[[], list[int]]]:
        """Start aligning the sequences. See `CrossAttending.align`."""
        results: dict[int, Callable[[], list[int]]] = {}
        for batch in self._batches(requests):
            both = self._attention_and_scores([requests[index] for index in batch], cache)
            download = Download([self._group.all_reduce(both)], cache.device)
            for position, index in enumerate(batch):
                results[index] = partial(_token_starts, download, position, requests[index])
        return [results[index] for index in range(len(requests))]

    def _batches(self, requests: list[AlignmentRequest]) -> list[list[int]]:
        """Group sequences of similar length, since each is padded to the longest of its batch."""
        batches: list[list[int]] = []
        tokens = 0
        for index in sorted(range(len(requests)), key=lambda index: requests[index].samples):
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

    def _attention_and_scores(self, requests: list[AlignmentRequest], cache: PagedCache) -> Tensor:
        """Sum the heads' attention, both as it is and normalised and median-filtered.

        The result is [2, sequences, tokens, rows]. Padding comes before a sequence's tokens, and after its
        rows.
        """
        device = cache.device
        slots = [sequence.slots[-sequence.count - _PROMPT_ROWS :] for sequence in requests]
        token_counts, row_counts = [*map(len, slots)], [*map(_audio_rows, requests)]
        tokens, rows = max(token_counts), max(row_counts)
        width = pages_for(rows)
        # A shorter sequence is padded by repeating its own pages and its first slot. The masks hide those.
        pages = indices([(sequence.audio_pages * width)[:width] for sequence in requests], device).flatten()
        padded_slots = [row[:1] * (tokens - len(row)) + row for row in slots]
        sizes = indices([token_counts, row_counts], device)
        num_tokens, num_rows = sizes[:, :, None, None]
        is_token = torch.arange(tokens, device=device)[:, None] >= tokens - num_tokens
        is_past_end = torch.arange(rows, device=device) >= num_rows

        stored = cache.queries[indices(padded_slots, device)]
        queries = stored.view(len(requests), tokens, len(self._heads), self._head_size).permute(2, 0, 1, 3)
        queries = queries * self._head_size**-0.5
        attention, scores = both = stored.new_zeros(2, len(requests), tokens, rows)
        for first in range(0, len(self._heads), self._heads_per_batch):
            heads = slice(first, first + self._heads_per_batch)
            keys = torch.stack(
                [cache.layers[layer][:, 0, head].index_select(0, pages) for layer, head in self._heads[heads]]
            )
            keys = keys.view(len(keys), len(requests), width, self._head_size, PAGE_TOKENS).transpose(2, 3)
            weights = queries[heads] @ keys.flatten(3)[..., :rows].float()
            weights = weights.masked_fill_(is_past_end, -torch.inf).softmax(3).mul_(is_token)
            attention += weights.sum(0)
            weights.sub_(weights.sum(2, keepdim=True) / num_tokens).mul_(is_token)
            weights /= (weights.square().sum(2, keepdim=True) / num_tokens).sqrt_().clamp_(min=1e-18)
            scores += median_of_seven(_reflect_pad(weights, num_rows)).sum(0)
        return both


def _audio_rows(request: AlignmentRequest) -> int:
    return -(-request.samples // ROW_SAMPLES)


def _reflect_pad(x: Tensor, lengths: Tensor) -> Tensor:
    """Pad the last axis by reflection: before its start, and after each sequence's own length."""
    steps = torch.arange(1, _SMOOTHING_MARGIN + 1, device=x.device)
    last, shape = lengths - 1, (*x.shape[:-1], -1)
    sources = torch.cat([steps.minimum(last), (last - steps).clamp_(min=0)], -1)
    targets = torch.cat([(-steps).expand(*last.shape[:-1], -1), last + steps], -1) + _SMOOTHING_MARGIN
    padded = F.pad(x, (_SMOOTHING_MARGIN, _SMOOTHING_MARGIN))
    return padded.scatter_(-1, targets.expand(shape), x.gather(-1, sources.expand(shape)))


def _token_starts(download: Download, position: int, request: AlignmentRequest) -> list[int]:
    """Wait for one sequence's scores, and return the sample at which each token begins, then the end."""
    attention, scores = download.wait()[0].numpy()[:, position, -request.count :, : _audio_rows(request)]
    end = min(_last_peak(attention) + _ROWS_PAST_LAST_PEAK, scores.shape[1])
    return [min(row * ROW_SAMPLES, request.samples) for row in [*best_path(scores[:, :end]), end]]


def _last_peak(attention: NDArray[np.float32]) -> int:
    """The furthest audio row on which the tokens' attention peaks."""
    # The last token is mostly the stop token, which says nothing of how far the words got.
    peaks = attention[: max(len(attention) - 1, 1)].argmax(1)
    if len(peaks) < 3:
        return int(peaks.max())
    # Two neighbouring tokens must get that far, so that one stray peak does not count.
    return int(np.minimum(peaks[1:], peaks[:-1]).max())


def median_of_seven(x: Tensor) -> Tensor:
    """The median of each seven neighbours along the last axis. Neighbouring windows share comparisons."""
    first, second, third = x[..., :-2], x[..., 1:-1], x[..., 2:]
    smaller, larger = first.minimum(second), first.maximum(second)
    triples = smaller.minimum(third), third.clamp(smaller, larger), larger.maximum(third)
    # Pairing the sorted three on the left with the sorted three on the right, reversed, splits the six
    # into a lower and an upper half.
    pairs = [(left[..., :-4], right[..., 4:]) for left, right in zip(triples, triples[::-1], strict=True)]
    lower, upper = [a.minimum(b) for a, b in pairs], [a.maximum(b) for a, b in pairs]
    return x[..., 3:-3].clamp(
        lower[0].maximum(lower[1]).maximum(lower[2]), upper[0].minimum(upper[1]).minimum(upper[2])
    )


def best_path(scores: NDArray[np.float32]) -> list[int]:
    """Dynamic time warping: the column at which each row begins, on the monotonic path of highest sum."""
    sums = scores.cumsum(1, dtype=np.float64)
    entries = scores - sums  # becomes: the best total on entering a row at a column, less the row so far
    totals = np.empty_like(sums)
    totals[0] = sums[0]
    for row in range(1, len(scores)):
        entries[row, 0] += totals[row - 1, 0]
        entries[row, 1:] += np.maximum(totals[row - 1, 1:], totals[row - 1, :-1])
        totals[row] = sums[row] + np.maximum.accumulate(entries[row])
    starts, last = [0] * len(scores), scores.shape[1] - 1
    for row in range(len(scores) - 1, 0, -1):
        start = starts[row] = int(entries[row, : last + 1].argmax())
        last = start - 1 if start and totals[row - 1, start - 1] >= totals[row - 1, start] else start
    return starts
