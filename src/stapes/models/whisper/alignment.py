"""When each token was spoken, from the cross-attention heads that follow the audio."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stapes.models.model import Spoken
from stapes.models.whisper.config import ROW_SAMPLES, WhisperConfig
from stapes.ops.backend import Backend
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU, Download, indices
from stapes.ops.pages import PAGE_TOKENS, pages_for

# Whisper's own method compares each token's attention with that of its three opening tokens as well.
_OPENING_ROWS = 3
_SMOOTHING_MARGIN = 3  # on each side of a median of seven
# The path ends this many rows (1.5 s) after the furthest that the tokens attend to. Forced on to the end
# of the clip, it would spread the words over any speech that the decoder left out.
_ROWS_PAST_REACH = 75
# The values in one tensor, of which a median holds about twelve: some 400 MB in all.
_GPU_GROUP_VALUES = 8 << 20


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
        self._at_once = 1 if ops.device == CPU else min(len(heads), 16)
        self._group_values = 0 if ops.device == CPU else _GPU_GROUP_VALUES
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

    def times(self, spoken: list[Spoken], cache: PagedCache) -> list[Callable[[], list[int]]]:
        timers: dict[int, Callable[[], list[int]]] = {}
        for group in self._groups(spoken):
            both = self._attention_and_scores([spoken[index] for index in group], cache)
            download = Download([self._group.sum(both)], cache.device)
            for place, index in enumerate(group):
                timers[index] = partial(_starts, download, place, spoken[index])
        return [timers[index] for index in range(len(spoken))]

    def _groups(self, spoken: list[Spoken]) -> list[list[int]]:
        """Sequences of like length go together, since each is padded to the largest of its group."""
        groups: list[list[int]] = []
        tokens = 0
        for index in sorted(range(len(spoken)), key=lambda index: spoken[index].samples):
            own = spoken[index]
            tokens = max(tokens, own.count)
            # A head's keys count as well, as a row for each value of a key.
            size = self._at_once * (tokens + self._size) * _rows(own)
            if groups and (len(groups[-1]) + 1) * size <= self._group_values:
                groups[-1].append(index)
            else:
                groups.append([index])
                tokens = own.count
        return groups

    def _attention_and_scores(self, spoken: list[Spoken], cache: PagedCache) -> Tensor:
        """[2, sequences, tokens, rows]. Padding comes before a sequence's tokens, and after its rows."""
        device, slots = cache.device, [own.slots[-own.count - _OPENING_ROWS :] for own in spoken]
        tokens, rows = max(map(len, slots)), max(map(_rows, spoken))
        width = pages_for(rows)
        pages = indices([(own.audio_pages * width)[:width] for own in spoken], device).flatten()
        sizes = indices([[len(own) for own in slots], [_rows(own) for own in spoken]], device)
        own_tokens, own_rows = sizes[:, :, None, None]
        is_token = torch.arange(tokens, device=device)[:, None] >= tokens - own_tokens
        is_past_end = torch.arange(rows, device=device) >= own_rows

        kept = cache.queries[indices([own[:1] * (tokens - len(own)) + own for own in slots], device)]
        queries = kept.view(len(spoken), tokens, len(self._heads), self._size).permute(2, 0, 1, 3)
        queries = queries * self._size**-0.5
        attention, scores = both = kept.new_zeros(2, len(spoken), tokens, rows)
        for first in range(0, len(self._heads), self._at_once):
            some = slice(first, first + self._at_once)
            keys = torch.stack(
                [cache.layers[layer][:, 0, head].index_select(0, pages) for layer, head in self._heads[some]]
            )
            keys = keys.view(len(keys), len(spoken), width, self._size, PAGE_TOKENS).transpose(2, 3)
            weights = queries[some] @ keys.flatten(3)[..., :rows].float()
            weights = weights.masked_fill_(is_past_end, -torch.inf).softmax(3).mul_(is_token)
            attention += weights.sum(0)
            weights.sub_(weights.sum(2, keepdim=True) / own_tokens).mul_(is_token)
            weights /= (weights.square().sum(2, keepdim=True) / own_tokens).sqrt_().clamp_(min=1e-18)
            scores += median_of_seven(_reflected(weights, own_rows)).sum(0)
        return both


def _rows(spoken: Spoken) -> int:
    return -(-spoken.samples // ROW_SAMPLES)


def _reflected(x: Tensor, lengths: Tensor) -> Tensor:
    """Mirrored for three columns before the first, and after the last of each sequence's `lengths`."""
    steps = torch.arange(1, _SMOOTHING_MARGIN + 1, device=x.device)
    last, shape = lengths - 1, (*x.shape[:-1], -1)
    sources = torch.cat([steps.minimum(last), (last - steps).clamp_(min=0)], -1)
    targets = torch.cat([(-steps).expand(*last.shape[:-1], -1), last + steps], -1) + _SMOOTHING_MARGIN
    padded = F.pad(x, (_SMOOTHING_MARGIN, _SMOOTHING_MARGIN))
    return padded.scatter_(-1, targets.expand(shape), x.gather(-1, sources.expand(shape)))


def _starts(download: Download, place: int, spoken: Spoken) -> list[int]:
    attention, scores = download.wait()[0].numpy()[:, place, -spoken.count :, : _rows(spoken)]
    end = min(_reach(attention) + _ROWS_PAST_REACH, scores.shape[1])
    return [min(row * ROW_SAMPLES, spoken.samples) for row in [*best_path(scores[:, :end]), end]]


def _reach(attention: NDArray[np.float32]) -> int:
    # The last token is mostly the stop token, which says nothing of how far the words got.
    peaks = attention[: max(len(attention) - 1, 1)].argmax(1)
    if len(peaks) < 3:
        return int(peaks.max())
    # One stray peak must not count.
    return int(np.minimum(peaks[1:], peaks[:-1]).max())


def median_of_seven(x: Tensor) -> Tensor:
    """Of each seven neighbours along the last axis, from comparisons that neighbouring places share."""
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
