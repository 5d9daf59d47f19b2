"""Greedy decoding of many clips at once, for TDT and for CTC."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stapes.engine.hotwords.trie import Trie
from stapes.engine.messages import FinishReason
from stapes.models.transducer import CtcModel, TdtModel
from stapes.ops.devices import indices


@dataclass(eq=False)
class Transcription:
    """One clip's tokens so far. Positions count the encoder's rows."""

    num_rows: int
    max_tokens: int | None = None
    hotwords: Trie | None = None
    row: int = 0  # the next to be read
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    is_finite: bool = True

    def add(self, token: int, logprob: float, num_rows: int) -> None:
        """Take a token that begins at `row`, or end at the limit."""
        if len(self.tokens) == self.max_tokens:
            self.finish_reason = "length"
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.spans.append((self.row, min(self.row + num_rows, self.num_rows)))

    def move_on(self, num_rows: int) -> None:
        self.row += num_rows
        if self.row >= self.num_rows:
            self.finish_reason = self.finish_reason or "stop"


class Search(Protocol):
    """Decodes the transcriptions that have been started, until each has a `finish_reason`."""

    def start(self, transcriptions: list[Transcription], rows: Tensor) -> None:
        """Take new ones, with the encoder's output for them, end to end."""

    def advance(self) -> None:
        """Make one choice for each."""

    def drop(self, transcription: Transcription) -> None:
        """Free what it holds, if it has been started."""


def make_search(model: TdtModel | CtcModel, slots: int, max_rows: int, device: torch.device) -> Search:
    if isinstance(model, TdtModel):
        return TdtSearch(model, slots, max_rows, device)
    return CtcSearch(model.blank)


class CtcSearch:
    """Each row is chosen by itself, so a transcription ends as it starts."""

    def __init__(self, blank: int) -> None:
        self._blank = blank

    def start(self, transcriptions: list[Transcription], rows: Tensor) -> None:
        logprobs, tokens = (part.tolist() for part in rows.log_softmax(1).max(1))
        first = 0
        for each in transcriptions:
            own = slice(first, first := first + each.num_rows)
            self._collapse(each, tokens[own], logprobs[own])

    def _collapse(self, transcription: Transcription, tokens: list[int], logprobs: list[float]) -> None:
        """Drop the blanks, and make one token of each run."""
        transcription.is_finite = all(map(math.isfinite, logprobs))
        while not transcription.finish_reason:
            row, length = transcription.row, 1
            while row + length < len(tokens) and tokens[row + length] == tokens[row]:
                length += 1
            if tokens[row] != self._blank:
                transcription.add(tokens[row], max(logprobs[row : row + length]), length)
            transcription.move_on(length)

    def advance(self) -> None:
        pass

    def drop(self, transcription: Transcription) -> None:
        pass


class TdtSearch:
    """Each transcription has a slot for its rows and its state, so that it can join or leave at any step."""

    def __init__(self, model: TdtModel, slots: int, max_rows: int, device: torch.device) -> None:
        self._model, self._max_rows, self._device = model, max_rows, device
        # Low slots are reused first, so memory that is not needed is never touched.
        self._rows = torch.empty(slots * max_rows, model.row_size, device=device)
        self._states = torch.empty(slots, model.state_size, device=device)
        self._slots: dict[Transcription, int] = {}
        self._first_state = model.predict(indices([model.blank], device), torch.zeros_like(self._states[:1]))

    def start(self, transcriptions: list[Transcription], rows: Tensor) -> None:
        slots = sorted(set(range(len(self._states))) - set(self._slots.values()))[: len(transcriptions)]
        own = dict(zip(transcriptions, slots, strict=True))
        self._slots |= own
        places = [slot * self._max_rows + np.arange(each.num_rows) for each, slot in own.items()]
        self._rows.index_copy_(0, indices(np.concatenate(places), self._device), rows)
        self._states.index_copy_(0, indices(slots, self._device), self._first_state.expand(len(slots), -1))

    def advance(self) -> None:
        running = [each for each in self._slots if not each.finish_reason]
        if not running:
            return
        slots = [self._slots[each] for each in running]
        rows = [slot * self._max_rows + each.row for slot, each in zip(slots, running, strict=True)]
        state_indices, row_indices = indices([slots, rows], self._device)
        logits = self._model.join(
            self._rows.index_select(0, row_indices), self._states.index_select(0, state_indices)
        )
        vocab_size = self._model.vocab_size
        logprobs, tokens = logits[:, :vocab_size].log_softmax(1).max(1)
        # As one tensor, so that a GPU is waited for once.
        chosen = torch.stack([logprobs, tokens, logits[:, vocab_size:].argmax(1)], 1).tolist()
        written = {}
        for each, (logprob, token, duration) in zip(running, chosen, strict=True):
            self._choose(each, int(token), logprob, self._model.durations[int(duration)])
            if token != self._model.blank and not each.finish_reason:
                written[each] = int(token)
        if written:
            self._feed(written)

    def _choose(self, transcription: Transcription, token: int, logprob: float, duration: int) -> None:
        if not math.isfinite(logprob):
            transcription.is_finite, transcription.finish_reason = False, "stop"
        elif token == self._model.blank:
            transcription.move_on(max(duration, 1))
        else:
            transcription.add(token, logprob, duration)
            recent = transcription.spans[-self._model.max_symbols :]
            is_stuck = len(recent) == self._model.max_symbols and recent[0][0] == transcription.row
            transcription.move_on(max(duration, 1) if is_stuck else duration)

    def _feed(self, tokens: dict[Transcription, int]) -> None:
        slots, ids = indices([[self._slots[each] for each in tokens], [*tokens.values()]], self._device)
        self._states.index_copy_(0, slots, self._model.predict(ids, self._states.index_select(0, slots)))

    def drop(self, transcription: Transcription) -> None:
        self._slots.pop(transcription, None)
