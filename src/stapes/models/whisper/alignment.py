"""When each token was spoken, from the cross-attention heads that follow the audio."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.whisper.config import ROW_SAMPLES, WhisperConfig
from stapes.ops.backend import Backend
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU, Download
from stapes.ops.pages import PAGE_TOKENS, pages_for

# Whisper's own method compares each token's attention with that of its three opening tokens as well.
_OPENING_ROWS = 3
_SMOOTHING_ROWS = 7
# The path ends this many rows (1.5 s) after the furthest that the tokens attend to. Forced on to the end
# of the clip, it would spread the words over any speech that the decoder left out.
_ROWS_PAST_REACH = 75


def alignment_heads(config: WhisperConfig, listed: Any) -> list[tuple[int, int]]:
    """(layer, head) pairs. Checkpoints that list none, or their teacher's, get the decoder's upper half."""
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    every = [(layer, head) for layer in range(layers) for head in range(heads)]
    if isinstance(listed, list) and listed and all(isinstance(p, list) and tuple(p) in every for p in listed):
        return [pair for pair in every if list(pair) in listed]
    return every[layers // 2 * heads :]


class Aligner:
    """The heads' queries are kept in the pool as they are computed, so timing needs no second pass."""

    def __init__(self, heads: Sequence[tuple[int, int]], config: WhisperConfig, ops: Backend) -> None:
        self._group = ops.group
        held = range(config.decoder_attention_heads)[ops.group.share(config.decoder_attention_heads)]
        self._heads = [(layer, held.index(head)) for layer, head in heads if head in held]
        # On a CPU, one head's matrices stay in the processor's cache. A GPU pays for each launch.
        self._at_once = 1 if ops.device == CPU else 16
        self._size = config.d_model // config.decoder_attention_heads
        self._layers = sorted({layer for layer, _ in self._heads})
        places = [self._layers.index(layer) * len(held) + head for layer, head in self._heads]
        columns = [place * self._size + column for place in places for column in range(self._size)]
        self._columns = torch.tensor(columns, dtype=torch.int64).to(ops.device)
        self.width = len(columns)

    def keep(self, queries: list[Tensor], slots: Tensor, cache: PagedCache) -> None:
        """`queries` are the cross-attention queries of every layer."""
        if self._heads:
            side_by_side = torch.cat([queries[layer] for layer in self._layers], 1)
            cache.queries.index_copy_(0, slots, side_by_side.index_select(1, self._columns).float())

    def times(
        self, slots: Tensor, count: int, audio_pages: Tensor, samples: int, cache: PagedCache
    ) -> Callable[[], list[int]]:
        rows = -(-samples // ROW_SAMPLES)
        pages = audio_pages[: pages_for(rows)]
        kept = cache.queries[slots[-count - _OPENING_ROWS :]]
        queries = kept.view(len(kept), len(self._heads), self._size).transpose(0, 1) * self._size**-0.5
        attention, scores = both = kept.new_zeros(2, count, rows)
        for first in range(0, len(self._heads), self._at_once):
            some = slice(first, first + self._at_once)
            keys = torch.stack(
                [cache.layers[layer][:, 0, head].index_select(0, pages) for layer, head in self._heads[some]]
            )
            keys = keys.unflatten(2, (self._size, PAGE_TOKENS)).transpose(1, 2).flatten(2)[..., :rows].float()
            weights = (queries[some] @ keys).softmax(2)
            attention += weights[:, -count:].sum(0)
            weights -= weights.mean(1, keepdim=True)
            weights = weights[:, -count:] / weights.square().mean(1, keepdim=True).sqrt_().clamp_(min=1e-18)
            scores += median_of_seven(weights.flatten(0, 1)).view_as(weights).sum(0)
        return partial(_starts, Download([self._group.sum(both)], cache.device), samples)


def _starts(download: Download, samples: int) -> list[int]:
    attention, scores = download.wait()[0].numpy()
    end = min(_reach(attention) + _ROWS_PAST_REACH, scores.shape[1])
    return [min(row * ROW_SAMPLES, samples) for row in [*best_path(scores[:, :end]), end]]


def _reach(attention: NDArray[np.float32]) -> int:
    # The last token is mostly the stop token, which says nothing of how far the words got.
    peaks = attention[: max(len(attention) - 1, 1)].argmax(1)
    if len(peaks) < 3:
        return int(peaks.max())
    # One stray peak must not count.
    return int(np.minimum(peaks[1:], peaks[:-1]).max())


def median_of_seven(x: Tensor) -> Tensor:
    """A running median along each row, from comparisons that neighbouring places share."""
    if x.shape[1] <= _SMOOTHING_ROWS // 2:
        return x
    x = F.pad(x, (3, 3), "reflect")
    smaller, larger, third = x[:, :-2].minimum(x[:, 1:-1]), x[:, :-2].maximum(x[:, 1:-1]), x[:, 2:]
    triples = smaller.minimum(third), third.clamp(smaller, larger), larger.maximum(third)
    # Pairing the sorted three on the left with the sorted three on the right, reversed, splits the six
    # into a lower and an upper half.
    pairs = [(left[:, :-4], right[:, 4:]) for left, right in zip(triples, triples[::-1], strict=True)]
    lower, upper = [a.minimum(b) for a, b in pairs], [a.maximum(b) for a, b in pairs]
    return x[:, 3:-3].clamp(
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
