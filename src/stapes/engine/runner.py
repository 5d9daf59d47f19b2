"""Turning a step's work into tensors and running the model on them."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stapes.engine.core import Outcome
from stapes.engine.sampler import sample
from stapes.engine.scheduler import Work
from stapes.engine.sequence import Sequence
from stapes.models.model import Batch, CrossAttending, Model
from stapes.models.prompt import Audio, Embeddings
from stapes.ops.cache import PagedCache, PagedKeys
from stapes.ops.pages import PAGE_TOKENS, pages_for, slots_of


def _indices(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # Several times faster than torch.tensor.


class _Run(NamedTuple):
    """One lane's share of a work."""

    sequence: Sequence
    start: int
    stop: int
    tokens: list[int | None]
    pages: list[int]


class Runner:
    """A step writes only to its own sequences' pages, so one that failed can be run again."""

    def __init__(self, model: Model, cache: PagedCache) -> None:
        self._model = model
        self._cross = model if isinstance(model, CrossAttending) else None
        self._cache = cache
        # For models without cross-attention: each clip's rows, until the prompt has taken them.
        self._audio_rows: WeakKeyDictionary[Sequence, dict[range, Tensor]] = WeakKeyDictionary()
        self._timers: WeakKeyDictionary[Sequence, Callable[[list[int]], list[int]]] = WeakKeyDictionary()

    @torch.inference_mode()
    def run(self, step: list[Work]) -> list[Outcome]:
        outcomes = [Outcome() for _ in step]
        watching = [_watched_position(work) for work in step]
        scored = [
            [*watched, *range(work.stop - 1, work.stop + len(work.draft) - (not work.needs_token))]
            for work, watched in zip(step, watching, strict=True)
        ]
        logits = self.logits(step, scored)
        lanes, rows, row = [], [], 0
        for work, watched, outcome in zip(step, watching, outcomes, strict=True):
            for lane in range(len(work.sequence.lanes)):
                if watched and work.sequence.watch:
                    outcome.watched = float(logits[row].softmax(0)[work.sequence.watch[1]])
                    row += 1
                for drafted in range(work.needs_token + len(work.draft)):
                    lanes.append((work.sequence, _with(work.sequence.lanes[lane], work.draft[:drafted])))
                    rows.append(row)
                    row += 1
        offers = iter(sample(logits if len(rows) == len(logits) else logits[rows], lanes))
        for work, outcome in zip(step, outcomes, strict=True):
            if work.needs_token:
                outcome.candidates = [next(offers) for _ in work.sequence.lanes]
                outcome.after_draft = [next(offers) for _ in work.draft]
        return outcomes

    @torch.inference_mode()
    def times(self, sequence: Sequence) -> list[int]:
        if self._cross is None:
            timer = self._timers.get(sequence)
            return (
                timer([t for t in sequence.tokens[sequence.prompt_length :] if t is not None])
                if timer
                else []
            )
        # The last token was never fed to the model; the position before each token is what predicted it.
        slots = _indices(slots_of(sequence.lane_pages(0), 0, len(sequence.tokens) - 1))
        samples = len(sequence.clips[0].samples)
        return self._cross.times(
            slots, sequence.generated, _indices(sequence.cross_pages), samples, self._cache
        )

    def logits(self, step: list[Work], scored: Iterable[Iterable[int]]) -> Tensor:
        """Logits at the positions scored[i], for each lane of each step[i]."""
        self._encode(step)
        runs: list[_Run] = []
        positions: list[int] = []
        scored_rows: list[int] = []
        for work, wanted in zip(step, scored, strict=True):
            self._copy_lanes(work)
            for lane, tokens in enumerate(work.sequence.lanes):
                stop, pages = work.stop + len(work.draft), work.sequence.lane_pages(lane)
                runs.append(_Run(work.sequence, work.start, stop, _with(tokens, work.draft), pages))
                scored_rows += [len(positions) + position - work.start for position in wanted]
                positions += range(work.start, stop)
        batch = Batch(
            inputs=self._inputs(runs),
            positions=_indices(positions),
            slots=_indices([slot for run in runs for slot in slots_of(run.pages, run.start, run.stop)]),
            own_keys=_keys(runs, [run.pages for run in runs], [p + 1 for p in positions], biased=False),
            audio_keys=_audio_keys(runs),
            scored_rows=_indices(scored_rows),
        )
        return self._model.forward(batch, self._cache)

    def _copy_lanes(self, work: Work) -> None:
        """No lane is both a source and a target, so doing this again changes nothing."""
        for source, target, start in work.sequence.copies:
            sources, targets = work.sequence.lane_pages(source), work.sequence.lane_pages(target)
            for index in range(start // PAGE_TOKENS, pages_for(work.start)):
                self._cache.copy_page(sources[index], targets[index])

    def _encode(self, step: list[Work]) -> None:
        if self._cross is None:
            self._encode_inserts(step)
        elif sequences := [work.sequence for work in step if work.start == 0]:
            slots = [slot for s in sequences for slot in slots_of(s.cross_pages, 0, s.cross_rows)]
            self._cross.store_audio(
                self._model.encode([s.clips[0] for s in sequences]), _indices(slots), self._cache
            )

    def _encode_inserts(self, step: list[Work]) -> None:
        """Each clip when its positions come up, so that an hour of audio does not hold up one step."""
        wanted = [
            (work.sequence, span, part)
            for work in step
            if work.start < work.sequence.prompt_length
            for span, part in work.sequence.inserts.items()
            if isinstance(part, Audio)
            and work.start < span.stop
            and span.start < work.stop
            and span not in self._audio_rows.get(work.sequence, ())
        ]
        if not wanted:
            return
        encoded = self._model.encode([clip for *_, clip in wanted])
        rows = encoded.rows.split([len(span) for _, span, _ in wanted])
        for (sequence, span, _), own in zip(wanted, rows, strict=True):
            self._audio_rows.setdefault(sequence, {})[span] = own
        for (sequence, *_), timer in zip(wanted, encoded.timers, strict=False):
            if sequence.request.timed:
                self._timers[sequence] = timer

    def _inputs(self, runs: list[_Run]) -> Tensor:
        tokens = [token for run in runs for token in run.tokens[run.start : run.stop]]
        embedded = self._model.embed(_indices([token for token in tokens if token is not None]))
        if len(embedded) == len(tokens):
            return embedded
        inputs = embedded.new_empty(len(tokens), embedded.shape[1])
        has_id = torch.tensor([token is not None for token in tokens])
        inputs[has_id] = embedded
        inputs[~has_id] = torch.cat([rows for run in runs for rows in self._inserted_rows(run)])
        return inputs

    def _inserted_rows(self, run: _Run) -> list[Tensor]:
        pieces = []
        for span, part in run.sequence.inserts.items():
            if run.start < span.stop and span.start < run.stop:
                wanted = slice(max(run.start - span.start, 0), run.stop - span.start)
                if isinstance(part, Embeddings):
                    pieces.append(torch.tensor(part.rows[wanted]))
                else:
                    pieces.append(self._audio_rows[run.sequence][span][wanted])
        return pieces


def _with(tokens: list[int | None], draft: tuple[int, ...]) -> list[int | None]:
    return [*tokens, *draft] if draft else tokens


def _watched_position(work: Work) -> list[int]:
    watch = work.sequence.watch
    return [watch[0]] if watch and work.start <= watch[0] < work.stop else []


def _keys(runs: list[_Run], pages: list[list[int]], lengths: list[int], *, biased: bool) -> PagedKeys:
    starts = accumulate(map(len, pages[:-1]), initial=0)
    return PagedKeys(
        _indices([page for listed in pages for page in listed]),
        _indices(
            [start for run, start in zip(runs, starts, strict=True) for _ in range(run.start, run.stop)]
        ),
        _indices(lengths),
        biased,
    )


def _audio_keys(runs: list[_Run]) -> PagedKeys | None:
    if not runs[0].sequence.cross_rows:
        return None
    lengths = [run.sequence.cross_rows for run in runs for _ in range(run.start, run.stop)]
    return _keys(runs, [run.sequence.cross_pages for run in runs], lengths, biased=True)
