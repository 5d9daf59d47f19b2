"""Decoding steps as CUDA graphs: one launch in place of several hundred."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from stapes.errors import StartupError
from stapes.models.interfaces import DecoderSpec
from stapes.models.model import Batch, Model
from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.pages import PAGE_TOKENS

# Beyond this many rows, a step's kernels take longer than their launches.
_MAX_ROWS = 512
# The batch sizes that get a graph. Closer ones waste fewer rows on padding, and take longer to capture.
_GRAPH_SIZES = (1, 2, 4, 8, *range(16, _MAX_ROWS, 16))


class DecodeGraphs:
    """The model's `forward`, by a graph's replay where it can. A result is valid until the next call.

    A batch is padded to the next size that has a graph. Its spare rows write to the cache's last page, which
    the scheduler must not know of.
    """

    @torch.inference_mode()
    def __init__(
        self, model: Model, spec: DecoderSpec, cache: PagedCache, max_rows: int, max_pages: int
    ) -> None:
        self._model, self._spare_slot = model, (cache.pages - 1) * PAGE_TOKENS
        max_rows = min(2 * max_rows, _MAX_ROWS)  # A full batch, and the prompts of some new sequences.
        self._sizes = [*(size for size in _GRAPH_SIZES if size < max_rows), max_rows]

        def indices(value: int = 0, count: int = max_rows) -> Tensor:
            return torch.full([count], value, dtype=torch.int64, device=cache.device)

        def keys(biased: bool) -> PagedKeys:
            return PagedKeys(indices(count=max_rows * max_pages), indices(), indices(1), biased)

        # A graph reads from fixed addresses, so each batch is copied into this one.
        self._static = Batch(
            inputs=cache.key_bias.new_zeros(max_rows, spec.hidden_size),
            positions=indices(),
            slots=indices(self._spare_slot),
            self_attn_keys=keys(biased=False),
            cross_attn_keys=keys(biased=True) if spec.cross_attention else None,
            scored_rows=indices(),
        )
        self._logits = cache.key_bias.new_empty(max_rows, spec.vocab_size)
        try:
            self._graphs = self._capture(cache)
        except RuntimeError as error:
            raise StartupError(f"CUDA graphs cannot be captured ({error}); use --enforce-eager") from None

    def _capture(self, cache: PagedCache) -> dict[int, Any]:
        runtime, graphs = torch.get_device_module(cache.device), {}
        pool = runtime.graph_pool_handle()
        # Largest first, so that the others find room in its memory.
        for rows in reversed(self._sizes):
            batch = _first_rows(self._static, rows)
            self._model.forward(batch, cache)  # Kernels cannot be compiled during a capture.
            graphs[rows] = runtime.CUDAGraph()
            with runtime.graph(graphs[rows], pool=pool, capture_error_mode="thread_local"):
                self._logits[:rows].copy_(self._model.forward(batch, cache))
        return graphs

    def __call__(self, batch: Batch, cache: PagedCache) -> Tensor:
        rows, static = len(batch.inputs), self._static
        if batch.self_attn_keys.tiles is not None or rows > self._sizes[-1]:
            return self._model.forward(batch, cache)
        size = self._sizes[bisect_left(self._sizes, rows)]
        copies = [
            (static.inputs, batch.inputs),
            (static.positions, batch.positions),
            (static.slots, batch.slots),
            (static.scored_rows, batch.scored_rows),
        ]
        padding = [(static.slots, self._spare_slot)]
        static.scored_rows.zero_()
        for keys, given in (
            (static.self_attn_keys, batch.self_attn_keys),
            (static.cross_attn_keys, batch.cross_attn_keys),
        ):
            if keys and given:
                copies += [
                    (keys.pages, given.pages),
                    (keys.page_starts, given.page_starts),
                    (keys.lengths, given.lengths),
                ]
                padding.append((keys.lengths, 1))
        for target, source in copies:
            target[: len(source)].copy_(source)
        if rows < size:
            for target, value in padding:
                target[rows:size].fill_(value)
        self._graphs[size].replay()
        return self._logits[: len(batch.scored_rows)]


def _first_rows(batch: Batch, rows: int) -> Batch:
    def cut(keys: PagedKeys) -> PagedKeys:
        return PagedKeys(keys.pages, keys.page_starts[:rows], keys.lengths[:rows], keys.biased)

    return Batch(
        batch.inputs[:rows],
        batch.positions[:rows],
        batch.slots[:rows],
        cut(batch.self_attn_keys),
        batch.cross_attn_keys and cut(batch.cross_attn_keys),
        batch.scored_rows[:rows],
    )
