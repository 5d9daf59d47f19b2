"""Decoding with hotwords, for TDT and for CTC. `engine/hotwords/paths.py` describes the search.

The paths of a clip move through it together: only those at the earliest row take a step.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.engine.hotwords.paths import (
    SEARCH,
    Path,
    branches,
    ended,
    extended,
    promising,
    survivors,
)
from stapes.engine.hotwords.trie import Trie
from stapes.engine.transducer.search import Transcription
from stapes.models.transducer import CtcModel, TdtModel
from stapes.ops.devices import indices


@dataclass(eq=False)
class _State:
    """That of a TDT's prediction network. It is computed only for the paths that survive."""

    values: Tensor | None
    unfed: int | None = None  # the token that `values` do not hold yet


class _Place(NamedTuple):
    row: int
    spans: tuple[tuple[int, int], ...]
    state: _State


@dataclass
class _Clip:
    rows: Tensor
    trie: Trie
    paths: list[Path[_Place]]


class HotwordSearch:
    """A `Search` for transcriptions that have hotwords."""

    def __init__(self, model: TdtModel | CtcModel, device: torch.device) -> None:
        self._blank, self._device = model.blank, device
        self._tdt = model if isinstance(model, TdtModel) else None
        self._clips: dict[Transcription, _Clip] = {}

    def start(self, transcriptions: list[Transcription], rows: Tensor) -> None:
        for each, own in zip(transcriptions, rows.split([t.num_rows for t in transcriptions]), strict=True):
            assert each.hotwords
            zeros = torch.zeros(self._tdt.state_size, device=self._device) if self._tdt else None
            self._clips[each] = _Clip(own, each.hotwords, [Path(_Place(0, (), _State(zeros, self._blank)))])

    def drop(self, transcription: Transcription) -> None:
        self._clips.pop(transcription, None)

    def advance(self) -> None:
        running = {each: clip for each, clip in self._clips.items() if not each.finish_reason}
        if not running:
            return
        due = {each: _earliest(clip.paths) for each, clip in running.items()}
        scored = iter(self._score([(running[each], path) for each, paths in due.items() for path in paths]))
        for each, clip in running.items():
            paths = [path for path in clip.paths if path not in due[each]]
            for path in due[each]:
                logprobs, duration = next(scored)
                each.is_finite = each.is_finite and math.isfinite(logprobs.max())
                paths += self._children(clip, path, logprobs, duration) if each.is_finite else []
            if not each.is_finite:
                each.finish_reason = "stop"
                continue
            checked = (path if path.place.row < each.num_rows else ended(path) for path in paths)
            clip.paths = survivors(list(filter(None, checked)), SEARCH.max_paths)
            if all(path.has_ended for path in clip.paths):
                _finish(each, clip.paths[0])

    def _score(self, due: list[tuple[_Clip, Path[_Place]]]) -> list[tuple[NDArray[np.float32], int]]:
        """Return each path's log probabilities, and the rows that its next choice takes."""
        rows = torch.stack([clip.rows[path.place.row] for clip, path in due])
        if self._tdt is None:
            return [(logprobs, 1) for logprobs in rows.log_softmax(1).cpu().numpy()]
        states = [path.place.state for _, path in due]
        if unfed := [state for state in dict.fromkeys(states) if state.unfed is not None]:
            tokens = indices(np.array([state.unfed for state in unfed]), self._device)
            for state, values in zip(unfed, self._tdt.predict(tokens, _stacked(unfed)), strict=True):
                state.values, state.unfed = values, None
        logits, durations = self._tdt.join(rows, _stacked(states)).tensor_split([self._tdt.vocab_size], 1)
        lengths = [self._tdt.durations[index] for index in durations.argmax(1).tolist()]
        return list(zip(logits.log_softmax(1).cpu().numpy(), lengths, strict=True))

    def _children(
        self, clip: _Clip, path: Path[_Place], logprobs: NDArray[np.float32], duration: int
    ) -> list[Path[_Place]]:
        row, spans, state = path.place
        # In CTC, a token that goes on from the row before is no new one.
        is_running = not self._tdt and spans and spans[-1][1] == row
        silent = [self._blank, *([path.tokens[-1]] if is_running else [])]
        token = int(logprobs.argmax())
        own = token, float(logprobs[token])
        listed = [
            candidate
            for watched in clip.trie.watched(path.matches, path.last_token)
            for candidate in promising(watched, logprobs[watched.tokens], own[1])
            if candidate[0] not in silent
        ]
        written = [*branches(clip.trie, path, own, listed)]
        if token not in silent and (child := extended(clip.trie, path, own, own)):
            written.insert(0, child)

        spans = (*spans, (row, min(row + duration, len(clip.rows))))
        limit = self._tdt.max_symbols if self._tdt else 1
        is_stuck = len(spans) >= limit and spans[-limit][0] == row
        after = row + (max(duration, 1) if is_stuck else duration)
        children = [
            replace(each, place=_Place(after, spans, _State(state.values, each.tokens[-1])))
            for each in written
        ]
        # A hotword may have fewer tokens than the model would write, so its path may always pass over a row.
        if token in silent or path.pursued:
            passed = max(silent, key=lambda each: logprobs[each])
            spans = spans[:-1] if passed == self._blank else (*spans[:-2], (spans[-2][0], row + 1))
            place = _Place(row + max(duration, 1), spans, state)
            children.append(replace(path, place=place, score=path.score + float(logprobs[passed])))
        return children


def _earliest(paths: list[Path[_Place]]) -> list[Path[_Place]]:
    row = min(path.place.row for path in paths if not path.has_ended)
    return [path for path in paths if path.place.row == row and not path.has_ended]


def _stacked(states: list[_State]) -> Tensor:
    return torch.stack([state.values for state in states if state.values is not None])


def _finish(transcription: Transcription, path: Path[_Place]) -> None:
    kept = slice(transcription.max_tokens)
    transcription.tokens, transcription.logprobs = list(path.tokens[kept]), list(path.logprobs[kept])
    transcription.spans = list(path.place.spans[kept])
    transcription.finish_reason = "length" if len(transcription.tokens) < len(path.tokens) else "stop"
