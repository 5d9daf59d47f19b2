"""Turning a step's scheduled sequences into tensors and running the model on them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stapes.engine.decoder.encoder_cache import CacheEntry
from stapes.engine.decoder.overlap import Launched
from stapes.engine.decoder.sampler import Sampled, SampledRow
from stapes.engine.decoder.scheduler import ScheduledSequence
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.decoder.stepper import Outcome
from stapes.models.model import AlignmentRequest, Batch, CrossAttending, Encoded, Model, SpanRequest, Spans
from stapes.models.prompt import Audio, Embeddings
from stapes.ops.cache import PagedCache, PagedKeys, tile_bounds
from stapes.ops.devices import CPU, Download, indices, upload
from stapes.ops.pages import PAGE_TOKENS, pages_for, slots_of

# A prompt as short as Whisper's usual one attends row by row, as decoding does, so that it can share a graph.
_UNTILED_ROWS = 4


class _BeamSlice(NamedTuple):
    """The positions of one beam in a step."""

    sequence: Sequence
    start: int
    stop: int
    tokens: list[int | None]
    pages: list[int]


class _Clip(NamedTuple):
    """A clip that a step needs encoded."""

    audio: Audio
    rows: int
    entry: CacheEntry | None


class _Launched:
    """A step whose sampling has been queued on the device. `logits` are at its `_scored_positions`."""

    def __init__(
        self, step: list[ScheduledSequence], logits: Tensor, span_logprobs: dict[Sequence, Tensor]
    ) -> None:
        self.step = step
        self._span_probed = list(span_logprobs)
        self._span_logprobs = Download(list(span_logprobs.values()), logits.device)
        self._rows: dict[Sequence, slice] = {}  # among the sampled rows
        sampled_rows: list[SampledRow] = []
        logit_rows: list[int] = []  # where each of those is in `logits`
        probe_probs: dict[Sequence, Tensor] = {}
        row = 0
        for item in step:
            sequence, first = item.sequence, len(sampled_rows)
            for tokens in sequence.beams:
                if sequence.probe and _probe_position(item) is not None:
                    probe_probs[sequence] = logits[row].softmax(0)[sequence.probe[1]]
                    row += 1
                if len(tokens) < item.stop:  # The step before is still sampling its last.
                    tokens = [*tokens, None]
                for drafted in range(_num_sampled_rows(item)):
                    sampled_rows.append((sequence, _with_draft(tokens, item.draft[:drafted])))
                    logit_rows.append(row)
                    row += 1
            self._rows[sequence] = slice(first, len(sampled_rows))
        self._probed = list(probe_probs)
        self._probe_probs = Download(list(probe_probs.values()), logits.device)
        if probe_probs:
            logits = logits[indices(logit_rows, logits.device)]
        self._sampled = Sampled(logits, sampled_rows)

    def tokens_for(self, next_step: list[ScheduledSequence]) -> Tensor:
        """The sampled tokens that the next step is fed, still on the device."""
        tokens = self._sampled.tokens
        rows = [self._rows[item.sequence].start for item in next_step if item.sequence in self._rows]
        return tokens[indices(rows, tokens.device)]

    def outcomes(self, wanted: list[ScheduledSequence]) -> list[Outcome]:
        candidates = self._sampled.candidates()
        probe_probs = dict(zip(self._probed, map(float, self._probe_probs.wait()), strict=True))
        span_logprobs = {
            sequence: tuple(map(tuple, rows.tolist()))
            for sequence, rows in zip(self._span_probed, self._span_logprobs.wait(), strict=True)
        }
        outcomes = []
        for item in wanted:
            rows, beams = candidates[self._rows[item.sequence]], len(item.sequence.beams)
            probe_prob, spans = probe_probs.get(item.sequence), span_logprobs.get(item.sequence, ())
            outcomes.append(Outcome(rows[:beams], probe_prob, rows[beams:], spans))
        return outcomes


class ModelRunner:
    """Runs the encoder and the decoder for a step, and samples its tokens.

    A step writes only to its own sequences' pages, so one that failed can be run again.
    """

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
        self._aligners: WeakKeyDictionary[Sequence, Callable[[list[int]], list[int]]] = WeakKeyDictionary()

    def run(self, step: list[ScheduledSequence]) -> list[Outcome]:
        return self.launch(step).outcomes(step)

    @torch.inference_mode()
    def launch(self, step: list[ScheduledSequence], after: Launched | None = None) -> Launched:
        """Queue a step without waiting for the device. See `LaunchingRunner`."""
        fed = after.tokens_for(step) if isinstance(after, _Launched) else None
        logits = self.logits(step, map(_scored_positions, step), fed)
        return _Launched(step, logits, self._probe_spans(step))

    def _probe_spans(self, step: list[ScheduledSequence]) -> dict[Sequence, Tensor]:
        """Answer the `SpanProbe`s of the sequences whose audio this step has stored."""
        probes = {
            item.sequence: probe for item in step if (probe := item.sequence.span_probe) and not item.start
        }
        if not probes:
            return {}
        assert self._cross is not None
        requests = [
            SpanRequest(probe.token, sequence.cross_pages, sequence.clips[0], span)
            for sequence, probe in probes.items()
            for span in probe.spans
        ]
        logits = self._cross.listen(requests, self._cache).split(
            [len(probe.spans) for probe in probes.values()]
        )
        return {
            sequence: rows.index_select(1, self._indices(probe.candidates)).float().log_softmax(1)
            for (sequence, probe), rows in zip(probes.items(), logits, strict=True)
        }

    def token_times(self, sequence: Sequence) -> Spans:
        return self.launch_token_times([sequence])[0]()

    @torch.inference_mode()
    def launch_token_times(self, sequences: list[Sequence]) -> list[Callable[[], Spans]]:
        if self._cross is None:
            return [self._encoder_times(sequence).copy for sequence in sequences]
        # The last token was never fed to the model; the position before each token is what predicted it.
        requests = [
            AlignmentRequest(
                slots_of(sequence.beam_pages(0), 0, len(sequence.tokens) - 1),
                sequence.num_generated,
                sequence.cross_pages,
                sequence.clips[0],
            )
            for sequence in sequences
        ]
        return self._cross.align(requests, self._cache)

    def _encoder_times(self, sequence: Sequence) -> Spans:
        """Token times from the aligner that the encoder gave with the clip, such as a CTC head."""
        aligner, generated = self._aligners.get(sequence), sequence.tokens[sequence.prompt_length :]
        return [*pairwise(aligner([token for token in generated if token is not None]))] if aligner else []

    def logits(
        self, step: list[ScheduledSequence], scored: Iterable[Iterable[int]], fed: Tensor | None = None
    ) -> Tensor:
        """Logits at the positions scored[i], for each beam of each step[i].

        `fed` are the tokens of the first sequences, which have one position each.
        """
        self._encode(step)
        slices: list[_BeamSlice] = []
        positions: list[int] = []
        scored_rows: list[int] = []
        for item, wanted in zip(step, scored, strict=True):
            self._copy_beams(item)
            sequence, stop = item.sequence, item.stop + len(item.draft)
            for index, tokens in enumerate(sequence.beams):
                pages = sequence.beam_pages(index)
                slices.append(_BeamSlice(sequence, item.start, stop, _with_draft(tokens, item.draft), pages))
                scored_rows += [len(positions) + position - item.start for position in wanted]
                positions += range(item.start, stop)
        tiles = None
        if self._cache.device != CPU and any(beam.stop - beam.start > _UNTILED_ROWS for beam in slices):
            tiles = self._indices(tile_bounds(beam.stop - beam.start for beam in slices))
        lengths = [position + 1 for position in positions]
        self_attn_keys = self._keys(slices, [beam.pages for beam in slices], lengths, tiles, biased=False)
        cross_attn_keys = None
        if self._cross is not None:
            lengths = [beam.sequence.cross_rows for beam in slices for _ in range(beam.start, beam.stop)]
            cross_pages = [beam.sequence.cross_pages for beam in slices]
            cross_attn_keys = self._keys(slices, cross_pages, lengths, tiles, biased=True)
        slots = [slot for beam in slices for slot in slots_of(beam.pages, beam.start, beam.stop)]
        batch = Batch(
            inputs=self._inputs(slices) if fed is None else self._fed_inputs(slices, fed),
            positions=self._indices(positions),
            slots=self._indices(slots),
            self_attn_keys=self_attn_keys,
            cross_attn_keys=cross_attn_keys,
            scored_rows=self._indices(scored_rows),
        )
        return self._forward(batch, self._cache)

    def _keys(
        self,
        slices: list[_BeamSlice],
        pages: list[list[int]],
        lengths: list[int],
        tiles: Tensor | None,
        *,
        biased: bool,
    ) -> PagedKeys:
        """The page table of a step: each row attends to `lengths[row]` keys on its beam's `pages`."""
        starts = accumulate(map(len, pages[:-1]), initial=0)
        by_row = [
            start for beam, start in zip(slices, starts, strict=True) for _ in range(beam.start, beam.stop)
        ]
        table = [page for beam_pages in pages for page in beam_pages]
        return PagedKeys(self._indices(table), self._indices(by_row), self._indices(lengths), biased, tiles)

    def _copy_beams(self, item: ScheduledSequence) -> None:
        """Copy the pages of beams that changed parent.

        No beam is both a source and a target, so running the step again changes nothing.
        """
        for source, target, start in item.sequence.copies:
            sources, targets = item.sequence.beam_pages(source), item.sequence.beam_pages(target)
            for index in range(start // PAGE_TOKENS, pages_for(item.start)):
                self._cache.copy_page(sources[index], targets[index])

    def _encode(self, step: list[ScheduledSequence]) -> None:
        """Run the encoder on the clips that this step is the first to need."""
        if self._cross is None:
            self._encode_inserts(step)
        elif sequences := [
            item.sequence for item in step if not (item.start or item.sequence.encoder_layers)
        ]:
            slots = [slot for s in sequences for slot in slots_of(s.cross_pages, 0, s.cross_rows)]
            clips = [_Clip(s.clips[0], s.cross_rows, s.encoder_entry) for s in sequences]
            self._cross.store_audio(self._encode_clips(clips), self._indices(slots), self._cache)

    @torch.inference_mode()
    def encode_in_layers(self, sequence: Sequence) -> Iterator[None]:
        assert self._cross is not None
        entry = sequence.encoder_entry
        if not (encoded := entry and entry.encoded):
            encoded = yield from self._cross.encode_in_layers([sequence.clips[0]])
            _store_in_cache(encoded, entry)
        slots = slots_of(sequence.cross_pages, 0, sequence.cross_rows)
        self._cross.store_audio(encoded, self._indices(slots), self._cache)

    def _encode_inserts(self, step: list[ScheduledSequence]) -> None:
        """Encode each clip when its positions come up, so that an hour of audio does not hold up one step."""
        if self._audio_rows:
            self._drop_used_audio_rows(step)
        needed = [
            (item.sequence, span, part)
            for item in step
            if item.start < item.sequence.prompt_length
            for span, part in item.sequence.inserts.items()
            if isinstance(part, Audio)
            and item.start < span.stop
            and span.start < item.stop
            and span not in self._audio_rows.get(item.sequence, ())
        ]
        if not needed:
            return
        encoded = self._encode_clips([_Clip(clip, len(span), s.encoder_entry) for s, span, clip in needed])
        rows = encoded.rows.split([len(span) for _, span, _ in needed])
        for (sequence, span, _), clip_rows in zip(needed, rows, strict=True):
            self._audio_rows.setdefault(sequence, {})[span] = clip_rows
        for (sequence, *_), aligner in zip(needed, encoded.aligners, strict=False):
            if sequence.request.timed:
                self._aligners[sequence] = aligner

    def _drop_used_audio_rows(self, step: list[ScheduledSequence]) -> None:
        for item in step:
            held = self._audio_rows.pop(item.sequence, {})
            if needed := {span: rows for span, rows in held.items() if span.stop > item.start}:
                self._audio_rows[item.sequence] = needed

    def _encode_clips(self, clips: list[_Clip]) -> Encoded:
        """The clips' rows, end to end. Those that the encoder cache holds are not encoded again."""
        cached = [clip.entry.encoded if clip.entry else None for clip in clips]
        missing = [clip for clip, hit in zip(clips, cached, strict=True) if hit is None]
        fresh: list[Encoded] = []
        if missing:
            encoded = self._model.encode([clip.audio for clip in missing])
            if not any(clip.entry for clip in clips):
                return encoded
            fresh = _split(encoded, [clip.rows for clip in missing])
            for clip, output in zip(missing, fresh, strict=True):
                _store_in_cache(output, clip.entry)
            if len(missing) == len(clips):
                return encoded
        return _join([hit or fresh.pop(0) for hit in cached])

    def _fed_inputs(self, slices: list[_BeamSlice], fed: Tensor) -> Tensor:
        embedded, others = self._model.embed(fed), slices[len(fed) :]
        return torch.cat([embedded, self._inputs(others)]) if others else embedded

    def _inputs(self, slices: list[_BeamSlice]) -> Tensor:
        """The step's input rows: embedded tokens, with audio and embeddings at their positions."""
        tokens = [token for beam in slices for token in beam.tokens[beam.start : beam.stop]]
        embedded = self._model.embed(self._indices([token for token in tokens if token is not None]))
        if len(embedded) == len(tokens):
            return embedded
        rows = torch.cat([embedded, *(rows for beam in slices for rows in self._inserted_rows(beam))])
        # `rows` has the tokens first and then the inserts, so a stable sort gives their places.
        places = sorted(range(len(tokens)), key=lambda row: tokens[row] is None)
        return torch.empty_like(rows).index_copy_(0, self._indices(places), rows)

    def _inserted_rows(self, beam: _BeamSlice) -> list[Tensor]:
        pieces = []
        for span, part in beam.sequence.inserts.items():
            if beam.start < span.stop and span.start < beam.stop:
                wanted = slice(max(beam.start - span.start, 0), beam.stop - span.start)
                if isinstance(part, Embeddings):
                    pieces.append(upload(torch.tensor(part.rows[wanted]), self._cache.device))
                else:
                    pieces.append(self._audio_rows[beam.sequence][span][wanted])
        return pieces


def _split(encoded: Encoded, sizes: list[int]) -> list[Encoded]:
    """Each clip's part, as views. `sizes` are their rows."""
    return [
        Encoded(
            encoded.rows[start:stop],
            None if encoded.key_bias is None else encoded.key_bias[start:stop],
            encoded.aligners[index : index + 1],
            encoded.aligner_bytes,
        )
        for index, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0)))
    ]


def _join(parts: list[Encoded]) -> Encoded:
    biases = [part.key_bias for part in parts if part.key_bias is not None]
    return Encoded(
        torch.cat([part.rows for part in parts]),
        torch.cat(biases) if biases else None,
        [aligner for part in parts for aligner in part.aligners],
    )


def _store_in_cache(encoded: Encoded, entry: CacheEntry | None) -> None:
    """Put one clip's output into its cache entry, if there is room."""
    rows, bias = encoded.rows, encoded.key_bias
    nbytes = rows.nbytes + (0 if bias is None else bias.nbytes) + encoded.aligner_bytes
    if entry and entry.reserve(nbytes):
        # A view would keep the whole batch's output alive.
        entry.encoded = replace(encoded, rows=rows.clone(), key_bias=None if bias is None else bias.clone())


def _with_draft(tokens: list[int | None], draft: tuple[int, ...]) -> list[int | None]:
    return [*tokens, *draft] if draft else tokens


def _probe_position(item: ScheduledSequence) -> int | None:
    """The position that answers the prompt's `TokenProbe`, if this step computes it."""
    probe = item.sequence.probe
    return probe[0] if probe and item.start <= probe[0] < item.stop else None


def _scored_positions(item: ScheduledSequence) -> list[int]:
    """The positions of each beam whose logits are needed: the probe's, then those that give tokens."""
    sampled = range(item.stop - 1, item.stop - 1 + _num_sampled_rows(item))
    probe = _probe_position(item)
    return [*sampled] if probe is None else [probe, *sampled]


def _num_sampled_rows(item: ScheduledSequence) -> int:
    """How many rows of each beam give a token. A draft is scheduled only with the end of its prompt."""
    return 1 + len(item.draft) if item.needs_token else 0
