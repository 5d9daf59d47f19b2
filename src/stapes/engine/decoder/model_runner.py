"""Turning a step's work into tensors and running the model on them."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stapes.engine.decoder.overlap import Launched
from stapes.engine.decoder.sampler import Lane, Sampled
from stapes.engine.decoder.scheduler import ScheduledSequence
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.decoder.stepper import Outcome
from stapes.models.model import Batch, CrossAttending, Model, Spoken
from stapes.models.prompt import Audio, Embeddings
from stapes.ops.cache import PagedCache, PagedKeys, tile_bounds
from stapes.ops.devices import CPU, Download, indices, upload
from stapes.ops.pages import PAGE_TOKENS, pages_for, slots_of

# A prompt as short as Whisper's usual one attends row by row, as decoding does, so that it can share a graph.
_UNTILED_ROWS = 4


class _Run(NamedTuple):
    """One beam's share of a work."""

    sequence: Sequence
    start: int
    stop: int
    tokens: list[int | None]
    pages: list[int]


class _Launched:
    """A step that has been queued on the device."""

    def __init__(self, step: list[ScheduledSequence], watching: list[list[int]], logits: Tensor) -> None:
        self.step = step
        self._rows: dict[Sequence, slice] = {}  # among the sampled
        beams: list[Lane] = []
        rows, row, watched = [], 0, {}
        for work, positions in zip(step, watching, strict=True):
            sequence, first = work.sequence, len(beams)
            for tokens in sequence.beams:
                if positions and sequence.watch:
                    watched[sequence] = logits[row].softmax(0)[sequence.watch[1]]
                    row += 1
                if len(tokens) < work.stop:  # The step before is still choosing its last.
                    tokens = [*tokens, None]
                for drafted in range(work.needs_token + len(work.draft)):
                    beams.append((sequence, _with(tokens, work.draft[:drafted])))
                    rows.append(row)
                    row += 1
            self._rows[sequence] = slice(first, len(beams))
        self._watchers, self._watched = list(watched), Download(list(watched.values()), logits.device)
        self._sampled = Sampled(logits if row == len(rows) else logits[indices(rows, logits.device)], beams)

    def tokens_for(self, following: list[ScheduledSequence]) -> Tensor:
        tokens = self._sampled.tokens
        rows = [self._rows[work.sequence].start for work in following if work.sequence in self._rows]
        return tokens[indices(rows, tokens.device)]

    def outcomes(self, wanted: list[ScheduledSequence]) -> list[Outcome]:
        offers, watched = (
            self._sampled.offers(),
            dict(zip(self._watchers, map(float, self._watched.wait()), strict=True)),
        )
        outcomes = []
        for work in wanted:
            own, beams = offers[self._rows[work.sequence]], len(work.sequence.beams)
            outcomes.append(Outcome(own[:beams], watched.get(work.sequence), own[beams:]))
        return outcomes


class ModelRunner:
    """A step writes only to its own sequences' pages, so one that failed can be run again."""

    def __init__(
        self, model: Model, cache: PagedCache, forward: Callable[[Batch, PagedCache], Tensor] | None = None
    ) -> None:
        self._model = model
        self._forward = forward or model.forward
        self._cross = model if isinstance(model, CrossAttending) else None
        self._cache = cache
        self._indices = partial(indices, device=cache.device)
        # For models without cross-attention: each clip's rows, until the prompt has taken them.
        self._audio_rows: WeakKeyDictionary[Sequence, dict[range, Tensor]] = WeakKeyDictionary()
        self._timers: WeakKeyDictionary[Sequence, Callable[[list[int]], list[int]]] = WeakKeyDictionary()

    def run(self, step: list[ScheduledSequence]) -> list[Outcome]:
        return self.launch(step).outcomes(step)

    @torch.inference_mode()
    def launch(self, step: list[ScheduledSequence], after: Launched | None = None) -> Launched:
        watching = [_watched_position(work) for work in step]
        scored = [
            [*watched, *range(work.stop - 1, work.stop + len(work.draft) - (not work.needs_token))]
            for work, watched in zip(step, watching, strict=True)
        ]
        tokens = after.tokens_for(step) if isinstance(after, _Launched) else None
        return _Launched(step, watching, self.logits(step, scored, tokens))

    def times(self, sequence: Sequence) -> list[int]:
        return self.launch_times([sequence])[0]()

    @torch.inference_mode()
    def launch_times(self, sequences: list[Sequence]) -> list[Callable[[], list[int]]]:
        if self._cross is None:
            return [self._own_times(sequence).copy for sequence in sequences]
        # The last token was never fed to the model; the position before each token is what predicted it.
        spoken = [
            Spoken(
                slots_of(sequence.beam_pages(0), 0, len(sequence.tokens) - 1),
                sequence.generated,
                sequence.cross_pages,
                len(sequence.clips[0].samples),
            )
            for sequence in sequences
        ]
        return self._cross.times(spoken, self._cache)

    def _own_times(self, sequence: Sequence) -> list[int]:
        timer, said = self._timers.get(sequence), sequence.tokens[sequence.prompt_length :]
        return timer([token for token in said if token is not None]) if timer else []

    def logits(
        self, step: list[ScheduledSequence], scored: Iterable[Iterable[int]], fed: Tensor | None = None
    ) -> Tensor:
        """Logits at the positions scored[i], for each beam of each step[i].

        `fed` are the tokens of the first works, which have one position each.
        """
        self._encode(step)
        runs: list[_Run] = []
        positions: list[int] = []
        scored_rows: list[int] = []
        for work, wanted in zip(step, scored, strict=True):
            self._copy_beams(work)
            for beam, tokens in enumerate(work.sequence.beams):
                stop, pages = work.stop + len(work.draft), work.sequence.beam_pages(beam)
                runs.append(_Run(work.sequence, work.start, stop, _with(tokens, work.draft), pages))
                scored_rows += [len(positions) + position - work.start for position in wanted]
                positions += range(work.start, stop)
        tiles = None
        if self._cache.device != CPU and any(run.stop - run.start > _UNTILED_ROWS for run in runs):
            tiles = self._indices(tile_bounds(run.stop - run.start for run in runs))
        own_keys = self._keys(runs, [run.pages for run in runs], [p + 1 for p in positions], False, tiles)
        audio_keys = None
        if self._cross is not None:
            lengths = [run.sequence.cross_rows for run in runs for _ in range(run.start, run.stop)]
            audio_keys = self._keys(runs, [run.sequence.cross_pages for run in runs], lengths, True, tiles)
        batch = Batch(
            inputs=self._inputs(runs) if fed is None else self._fed_inputs(runs, fed),
            positions=self._indices(positions),
            slots=self._indices([slot for run in runs for slot in slots_of(run.pages, run.start, run.stop)]),
            own_keys=own_keys,
            audio_keys=audio_keys,
            scored_rows=self._indices(scored_rows),
        )
        return self._forward(batch, self._cache)

    def _keys(
        self, runs: list[_Run], pages: list[list[int]], lengths: list[int], biased: bool, tiles: Tensor | None
    ) -> PagedKeys:
        starts = accumulate(map(len, pages[:-1]), initial=0)
        by_row = [start for run, start in zip(runs, starts, strict=True) for _ in range(run.start, run.stop)]
        listed = [page for own in pages for page in own]
        return PagedKeys(self._indices(listed), self._indices(by_row), self._indices(lengths), biased, tiles)

    def _copy_beams(self, work: ScheduledSequence) -> None:
        """No beam is both a source and a target, so doing this again changes nothing."""
        for source, target, start in work.sequence.copies:
            sources, targets = work.sequence.beam_pages(source), work.sequence.beam_pages(target)
            for index in range(start // PAGE_TOKENS, pages_for(work.start)):
                self._cache.copy_page(sources[index], targets[index])

    def _encode(self, step: list[ScheduledSequence]) -> None:
        if self._cross is None:
            self._encode_inserts(step)
        elif sequences := [work.sequence for work in step if work.start == 0]:
            slots = [slot for s in sequences for slot in slots_of(s.cross_pages, 0, s.cross_rows)]
            self._cross.store_audio(
                self._model.encode([s.clips[0] for s in sequences]), self._indices(slots), self._cache
            )

    def _encode_inserts(self, step: list[ScheduledSequence]) -> None:
        """Each clip when its positions come up, so that an hour of audio does not hold up one step."""
        for work in step if self._audio_rows else ():
            held = self._audio_rows.pop(work.sequence, {})
            if needed := {span: rows for span, rows in held.items() if span.stop > work.start}:
                self._audio_rows[work.sequence] = needed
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

    def _fed_inputs(self, runs: list[_Run], fed: Tensor) -> Tensor:
        embedded, others = self._model.embed(fed), runs[len(fed) :]
        return torch.cat([embedded, self._inputs(others)]) if others else embedded

    def _inputs(self, runs: list[_Run]) -> Tensor:
        tokens = [token for run in runs for token in run.tokens[run.start : run.stop]]
        embedded = self._model.embed(self._indices([token for token in tokens if token is not None]))
        if len(embedded) == len(tokens):
            return embedded
        rows = torch.cat([embedded, *(rows for run in runs for rows in self._inserted_rows(run))])
        places = sorted(range(len(tokens)), key=lambda row: tokens[row] is None)
        return torch.empty_like(rows).index_copy_(0, self._indices(places), rows)

    def _inserted_rows(self, run: _Run) -> list[Tensor]:
        pieces = []
        for span, part in run.sequence.inserts.items():
            if run.start < span.stop and span.start < run.stop:
                wanted = slice(max(run.start - span.start, 0), run.stop - span.start)
                if isinstance(part, Embeddings):
                    pieces.append(upload(torch.tensor(part.rows[wanted]), self._cache.device))
                else:
                    pieces.append(self._audio_rows[run.sequence][span][wanted])
        return pieces


def _with(tokens: list[int | None], draft: tuple[int, ...]) -> list[int | None]:
    return [*tokens, *draft] if draft else tokens


def _watched_position(work: ScheduledSequence) -> list[int]:
    watch = work.sequence.watch
    return [watch[0]] if watch and work.start <= watch[0] < work.stop else []
