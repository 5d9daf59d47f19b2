"""Deciding which sequences run in each step, and on which pages. It holds no tensors.

Waiting sequences are admitted by priority. On a CPU, where every sequence makes a step longer, less urgent
kinds also sit out most steps. When the pool is full, the youngest of the least urgent is preempted: it gives
up its pages and is computed again later.
"""

import sys
from bisect import insort
from dataclasses import dataclass

from stapes.engine.decoder.page_pool import PagePool
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.waiting import WaitingLine
from stapes.ops.pages import PAGE_TOKENS, pages_for
from stapes.utils.priority import LONG, Turns, kind_of


@dataclass(frozen=True)
class Limits:
    """The sizes of the pool, the batch and a step."""

    pages: int
    max_sequences: int
    tokens_per_step: int  # positions, of prompts and of decoding alike
    # An average: a clip is encoded whole, and the next waits until the steps since have paid for it.
    encoder_rows_per_step: int
    idle_pages: int = 0  # how many may be kept after use, for later prompts to share
    prefix_caching: bool = True
    draft_tokens_per_step: int = sys.maxsize  # each takes a row of logits
    encoder_cache_bytes: int = 0
    pauses_less_urgent: bool = False


@dataclass(frozen=True)
class ScheduledSequence:
    """Positions `start` to `stop` of each beam of one sequence."""

    sequence: Sequence
    start: int
    stop: int
    draft: tuple[int, ...] = ()  # computed as well, at the positions from `stop` on

    @property
    def needs_token(self) -> bool:
        """False for a chunk of a prompt that is not its last."""
        return self.stop >= self.sequence.num_known

    @property
    def rows(self) -> int:
        """How many rows it adds to the batch."""
        return (self.stop - self.start) * len(self.sequence.beams) + len(self.draft)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = PagePool(limits.pages, limits.idle_pages)
        self._waiting: WaitingLine[Sequence] = WaitingLine()
        self._running: list[Sequence] = []  # by priority, and then the oldest first
        self._step_turns = Turns()
        self._encoder_debt = 0  # the rows encoded beyond the budget so far
        self.preemptions = 0

    @property
    def free_pages(self) -> int:
        return self._pool.num_free

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def can_admit(self) -> bool:
        """Whether the next waiting sequence fits, leaving aside any pages that it could share."""
        return (sequence := self._next_waiting()) is not None and self._fits(sequence, shared=0)

    def add(self, sequence: Sequence) -> None:
        if not self._limits.prefix_caching:
            sequence.page_keys = []
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._stop(sequence)
        else:
            self._waiting.remove(sequence)

    def unshare(self, sequence: Sequence) -> None:
        """Let no later prompt share the pages of one that has failed."""
        self._pool.unpublish(sequence.pages)
        sequence.num_computed = 0

    def schedule(self) -> list[ScheduledSequence]:
        """Running sequences first, then as many waiting ones as fit."""
        self._make_room()
        priorities = {*self._running_priorities(), *self._waiting.priorities}
        if not (self._limits.pauses_less_urgent and priorities):
            return self._schedule_for(priorities)
        first = self._step_turns.take(priorities)
        served = {each for each in priorities if each <= first or kind_of(each) == kind_of(first)}
        return self._schedule_for(served) or self._schedule_for(priorities)

    def _schedule_for(self, priorities: set[int]) -> list[ScheduledSequence]:
        step: list[ScheduledSequence] = []
        budget, draft_budget = self._limits.tokens_per_step, self._limits.draft_tokens_per_step
        for sequence in [each for each in self._running if each.request.priority in priorities]:
            self._publish(sequence)
            # One without pages has just been preempted for an older one.
            if budget > 0 and sequence.pages and self._grow_or_preempt(sequence):
                step.append(item := _next_positions(sequence, budget, draft_budget))
                budget, draft_budget = budget - item.rows, draft_budget - len(item.draft)
        if any(item.sequence.is_encoding for item in step):
            return step
        return self._admit_waiting(step, priorities)

    def _running_priorities(self) -> list[int]:
        return [sequence.request.priority for sequence in self._running]

    def _make_room(self) -> None:
        """Preempt less urgent sequences for the next waiting one. The last of a priority is spared."""
        while self._waiting and not self.can_admit:
            running = self._running_priorities()
            urgent = self._waiting.peek(running).request.priority
            spare = (i for i in reversed(range(1, len(running))) if urgent < running[i] == running[i - 1])
            if (index := next(spare, None)) is None:
                return
            self._preempt(index)

    def schedule_ahead(self, launched: list[ScheduledSequence], *, admit: bool) -> list[ScheduledSequence]:
        """Schedule the step after `launched`, whose tokens the device is still sampling.

        It is empty if that cannot be done without knowing them. The sequences that are fed those tokens come
        first. One that is filling a `Choice` skips this step.
        """
        decoding = [item for item in launched if not item.sequence.open_choices]
        if not decoding or not all(map(_is_plain_decode, decoding)):
            return []
        in_flight = {item.sequence for item in launched}
        paused = [sequence for sequence in self._running if sequence not in in_flight]
        missing = {item.sequence: pages_for(item.stop + 1) - len(item.sequence.pages) for item in decoding}
        missing |= {sequence: _self_attention_pages(sequence) - len(sequence.pages) for sequence in paused}
        growing = {sequence: count for sequence, count in missing.items() if count > 0}
        if sum(growing.values()) > self._pool.num_free:
            return []
        for sequence, count in growing.items():
            sequence.pages += self._pool.allocate(count)

        step = [ScheduledSequence(item.sequence, item.stop, item.stop + 1) for item in decoding]
        for item in decoding:
            self._publish(item.sequence)
        budget, draft_budget = self._budget_left(step)
        for sequence in paused:
            if budget > 0:
                step.append(item := _next_positions(sequence, budget, draft_budget))
                budget, draft_budget = budget - item.rows, draft_budget - len(item.draft)
        return self._admit_waiting(step, set(self._waiting.priorities)) if admit else step

    def _budget_left(self, step: list[ScheduledSequence]) -> tuple[int, int]:
        """The positions, and the drafted tokens, that a step may still take."""
        rows, drafted = sum(item.rows for item in step), sum(len(item.draft) for item in step)
        return self._limits.tokens_per_step - rows, self._limits.draft_tokens_per_step - drafted

    def _admit_waiting(self, step: list[ScheduledSequence], priorities: set[int]) -> list[ScheduledSequence]:
        """Add waiting sequences to `step`, as far as its budgets and the pool allow."""
        # The encoder's budget only protects running sequences, so without any the debt is forgiven.
        debt = max(self._encoder_debt, 0) if step else 0
        self._encoder_debt = debt - self._limits.encoder_rows_per_step
        budget, draft_budget = self._budget_left(step) if self._waiting else (0, 0)
        while budget > 0 and self._encoder_debt < 0 and (admitted := self._admit_next(priorities)):
            self._encoder_debt += admitted.encoder_rows
            step.append(item := _next_positions(admitted, budget, draft_budget))
            budget, draft_budget = budget - item.rows, draft_budget - len(item.draft)
        return step

    def _next_waiting(self) -> Sequence | None:
        has_room = len(self._running) < self._limits.max_sequences
        return self._waiting.peek(self._running_priorities()) if self._waiting and has_room else None

    def _fits(self, sequence: Sequence, shared: int) -> bool:
        """Whether its pages are free, and a spare one for every two running, which makes preemption rare."""
        needed = pages_for(sequence.cross_rows) + _self_attention_pages(sequence) - shared
        spare = (len(self._running) + 1) // 2
        return needed + spare <= self._pool.num_free

    def _admit_next(self, priorities: set[int]) -> Sequence | None:
        # Work that sits out this step is admitted only if more urgent work waits behind it.
        if priorities.isdisjoint(self._waiting.priorities) or (sequence := self._next_waiting()) is None:
            return None
        shared = self._pool.share(sequence.page_keys)
        # Nothing overtakes a sequence that does not fit, or small ones could starve it.
        if not self._fits(sequence, len(shared)):
            self._pool.free(shared)
            return None
        self._waiting.pop(self._running_priorities())
        sequence.cross_pages = self._pool.allocate(pages_for(sequence.cross_rows))
        sequence.pages = shared + self._pool.allocate(_self_attention_pages(sequence) - len(shared))
        sequence.num_published = len(shared)
        sequence.num_computed = len(shared) * PAGE_TOKENS
        is_long = self._limits.pauses_less_urgent and kind_of(sequence.request.priority) == LONG
        sequence.is_encoding = is_long and sequence.cross_rows > self._limits.encoder_rows_per_step
        insort(self._running, sequence, key=lambda each: each.request.priority)
        return sequence

    def _grow_or_preempt(self, sequence: Sequence) -> bool:
        """Preempt until `sequence` has its pages. False if that took `sequence` itself."""
        missing = _self_attention_pages(sequence) - len(sequence.pages)
        while missing > self._pool.num_free:
            if self._preempt(-1) is sequence:
                return False
        sequence.pages += self._pool.allocate(missing)
        return True

    def _preempt(self, index: int) -> Sequence:
        self._stop(sequence := self._running[index])
        self._waiting.put_back(sequence)
        self.preemptions += 1
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        """Offer the prompt's finished pages to later prompts that begin alike."""
        finished = min(sequence.num_computed // PAGE_TOKENS, len(sequence.page_keys))
        for index in range(sequence.num_published, finished):
            self._pool.publish(sequence.page_keys[index], sequence.pages[index])
            sequence.num_published += 1

    def _stop(self, sequence: Sequence) -> None:
        """Take a sequence out of the running batch, and free its pages."""
        self._running.remove(sequence)
        self._publish(sequence)
        self._pool.free(sequence.pages + sequence.cross_pages)
        sequence.pages, sequence.cross_pages, sequence.num_computed = [], [], 0
        sequence.encoder_layers = None


def _is_plain_decode(item: ScheduledSequence) -> bool:
    """Whether only the model needs to know the token that this step gives the sequence."""
    sequence = item.sequence
    is_plain = sequence.beam_width == 1 and not sequence.request.adjusts_logits
    return is_plain and item.needs_token and not item.draft


def _self_attention_pages(sequence: Sequence) -> int:
    return sequence.beam_width * pages_for(len(sequence.tokens) + len(sequence.draft))


def _next_positions(sequence: Sequence, budget: int, draft_budget: int) -> ScheduledSequence:
    """Schedule as many positions as `budget` allows, and then as much of the draft as `draft_budget` does."""
    positions = max(budget // len(sequence.beams), 1)
    start = sequence.num_computed
    stop = min(sequence.num_known, start + positions)
    spare = 0 if sequence.open_choices else start + positions - stop
    return ScheduledSequence(sequence, start, stop, sequence.draft[: min(spare, draft_budget)])
