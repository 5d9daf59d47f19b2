"""Turning a step's work into tensors and running the model on them."""

from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stapes.engine.sampler import sample
from stapes.engine.scheduler import Work
from stapes.engine.sequence import Sequence
from stapes.models.model import Batch, Model
from stapes.models.prompt import Audio, Embeddings
from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.pages import slots_of


def _indices(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # Several times faster than torch.tensor.


class Runner:
    """A step writes only to its own sequences' pages, so one that failed can be run again."""

    def __init__(self, model: Model, cache: PagedCache) -> None:
        self._model = model
        self._cache = cache
        # For models without cross-attention: each clip's rows, until the prompt has taken them.
        self._audio_rows: WeakKeyDictionary[Sequence, dict[range, Tensor]] = WeakKeyDictionary()

    @torch.inference_mode()
    def run(self, step: list[Work]) -> list[tuple[int, float]]:
        """A token and its log probability for each work that needs one."""
        logits = self.logits(step, [work.needs_token for work in step])
        return sample(logits, [work.sequence for work in step if work.needs_token])

    def logits(self, step: list[Work], scored: list[int]) -> Tensor:
        """Logits for the last scored[i] positions of each step[i]."""
        self._encode([work.sequence for work in step if work.start == 0 and work.sequence.clips])
        positions = [position for work in step for position in range(work.start, work.stop)]
        ends = accumulate(work.stop - work.start for work in step)
        batch = Batch(
            inputs=self._inputs(step),
            positions=_indices(positions),
            slots=_indices([slot for w in step for slot in slots_of(w.sequence.pages, w.start, w.stop)]),
            own_keys=_keys(step, [w.sequence.pages for w in step], [p + 1 for p in positions], biased=False),
            audio_keys=_audio_keys(step),
            scored_rows=_indices(
                [row for end, n in zip(ends, scored, strict=True) for row in range(end - n, end)]
            ),
        )
        return self._model.forward(batch, self._cache)

    def _encode(self, sequences: list[Sequence]) -> None:
        if not sequences:
            return
        encoded = self._model.encode([clip for sequence in sequences for clip in sequence.clips])
        if sequences[0].cross_rows:
            slots = [slot for s in sequences for slot in slots_of(s.cross_pages, 0, s.cross_rows)]
            self._model.store_audio(encoded, _indices(slots), self._cache)
            return
        for sequence, rows in zip(
            sequences, encoded.rows.split([s.encoder_rows for s in sequences]), strict=True
        ):
            spans = [span for span, part in sequence.inserts.items() if isinstance(part, Audio)]
            self._audio_rows[sequence] = dict(
                zip(spans, rows.split([len(span) for span in spans]), strict=True)
            )

    def _inputs(self, step: list[Work]) -> Tensor:
        tokens = [token for work in step for token in work.sequence.tokens[work.start : work.stop]]
        embedded = self._model.embed(_indices([token for token in tokens if token is not None]))
        if len(embedded) == len(tokens):
            return embedded
        inputs = embedded.new_empty(len(tokens), embedded.shape[1])
        has_id = torch.tensor([token is not None for token in tokens])
        inputs[has_id] = embedded
        inputs[~has_id] = torch.cat([rows for work in step for rows in self._inserted_rows(work)])
        return inputs

    def _inserted_rows(self, work: Work) -> list[Tensor]:
        pieces = []
        for span, part in work.sequence.inserts.items():
            if work.start < span.stop and span.start < work.stop:
                wanted = slice(max(work.start - span.start, 0), work.stop - span.start)
                if isinstance(part, Embeddings):
                    pieces.append(torch.tensor(part.rows[wanted]))
                else:
                    pieces.append(self._audio_rows[work.sequence][span][wanted])
        return pieces


def _keys(step: list[Work], pages: list[list[int]], lengths: list[int], *, biased: bool) -> PagedKeys:
    starts = accumulate(map(len, pages[:-1]), initial=0)
    return PagedKeys(
        _indices([page for listed in pages for page in listed]),
        _indices(
            [start for work, start in zip(step, starts, strict=True) for _ in range(work.start, work.stop)]
        ),
        _indices(lengths),
        biased,
    )


def _audio_keys(step: list[Work]) -> PagedKeys | None:
    if not step[0].sequence.cross_rows:
        return None
    lengths = [work.sequence.cross_rows for work in step for _ in range(work.start, work.stop)]
    return _keys(step, [work.sequence.cross_pages for work in step], lengths, biased=True)
