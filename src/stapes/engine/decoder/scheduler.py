"""Who runs in each step, and on which pages. It holds no tensors."""

from collections import deque
from dataclasses import dataclass

from stapes.engine.decoder.page_pool import PagePool
from stapes.engine.decoder.sequence import Sequence
from stapes.ops.pages import PAGE_TOKENS, pages_for


@dataclass(frozen=True)
class Limits:
    pages: int
    max_sequences: int
    tokens_per_step: int
    # An average: a clip is encoded whole, and the next waits until the steps since have paid for it.
    encoder_rows_per_step: int
    idle_pages: int = 0  # the most that are kept for later prompts to share
    shares_prefixes: bool = True
    drafted_per_step: int = 1 << 30  # each has its row of logits


@dataclass(frozen=True)
class ScheduledSequence:
    """Positions `start` to `stop` of each beam of one sequence."""

    sequence: Sequence
    start: int
    stop: int
    draft: tuple[int, ...] = ()  # computed as well, at the positions from `stop` on

    @property
    def needs_token(self) -> bool:
        return self.stop >= self.sequence.known

    @property
    def rows(self) -> int:
        return (self.stop - self.start) * len(self.sequence.beams) + len(self.draft)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = PagePool(limits.pages, limits.idle_pages)
        self._waiting: dict[int, deque[Sequence]] = {}  # by group, in the order of their turns
        self._running: list[Sequence] = []  # oldest first
        self._encoder_debt = 0
        self.preemptions = 0

    @property
    def free_pages(self) -> int:
        return self._pool.available

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def can_admit(self) -> bool:
        """Leaving aside any pages that the next in line could share."""
        return (sequence := self._next_in_line()) is not None and self._fits(sequence, shared=0)

    def add(self, sequence: Sequence) -> None:
        if not self._limits.shares_prefixes:
            sequence.page_keys = []
        self._waiting.setdefault(sequence.request.group, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._stop(sequence)
            return
        queue = self._waiting[sequence.request.group]
        queue.remove(sequence)
        if not queue:
            del self._waiting[sequence.request.group]

    def distrust(self, sequence: Sequence) -> None:
        """Let no later prompt share the pages of one that has failed."""
        self._pool.withdraw(sequence.pages)
        sequence.computed = 0

    def schedule(self) -> list[ScheduledSequence]:
        """Running sequences first, then as many waiting ones as fit."""
        step: list[ScheduledSequence] = []
        budget, drafts = self._limits.tokens_per_step, self._limits.drafted_per_step
        for sequence in list(self._running):
            self._publish(sequence)
            # One without pages has just been preempted for an older one.
            if budget > 0 and sequence.pages and self._make_room(sequence):
                step.append(work := _next_work(sequence, budget, drafts))
                budget, drafts = budget - work.rows, drafts - len(work.draft)
        return self._with_newcomers(step)

    def schedule_ahead(self, launched: list[ScheduledSequence], *, admit: bool) -> list[ScheduledSequence]:
        """The step after one whose tokens are still being chosen. Empty if it cannot do without them.

        The sequences that are fed those tokens come first. One that is choosing its language sits it out.
        """
        going_on = [work for work in launched if not work.sequence.open_choices]
        if not going_on or not all(map(_merely_goes_on, going_on)):
            return []
        busy = {work.sequence for work in launched}
        resting = [sequence for sequence in self._running if sequence not in busy]
        missing = {work.sequence: pages_for(work.stop + 1) - len(work.sequence.pages) for work in going_on}
        missing |= {sequence: _own_pages(sequence) - len(sequence.pages) for sequence in resting}
        growing = {sequence: count for sequence, count in missing.items() if count > 0}
        if sum(growing.values()) > self._pool.available:
            return []
        for sequence, count in growing.items():
            sequence.pages += self._pool.take(count)

        step = [ScheduledSequence(work.sequence, work.stop, work.stop + 1) for work in going_on]
        for work in going_on:
            self._publish(work.sequence)
        budget, drafts = self._room_beside(step)
        for sequence in resting:
            if budget > 0:
                step.append(work := _next_work(sequence, budget, drafts))
                budget, drafts = budget - work.rows, drafts - len(work.draft)
        return self._with_newcomers(step) if admit else step

    def _room_beside(self, step: list[ScheduledSequence]) -> tuple[int, int]:
        """The positions, and the drafted tokens, that a step may still take."""
        rows, drafted = sum(work.rows for work in step), sum(len(work.draft) for work in step)
        return self._limits.tokens_per_step - rows, self._limits.drafted_per_step - drafted

    def _with_newcomers(self, step: list[ScheduledSequence]) -> list[ScheduledSequence]:
        allowance = self._limits.encoder_rows_per_step
        self._encoder_debt = (max(self._encoder_debt, 0) if step else 0) - allowance
        budget, drafts = self._room_beside(step) if self._waiting else (0, 0)
        while budget > 0 and self._encoder_debt < 0 and (admitted := self._admit_next()):
            self._encoder_debt += admitted.encoder_rows
            step.append(work := _next_work(admitted, budget, drafts))
            budget, drafts = budget - work.rows, drafts - len(work.draft)
        return step

    def _next_in_line(self) -> Sequence | None:
        has_seat = len(self._running) < self._limits.max_sequences
        return next(iter(self._waiting.values()))[0] if self._waiting and has_seat else None

    def _fits(self, sequence: Sequence, shared: int) -> bool:
        """A page in hand for every other running sequence makes preemption rare."""
        needed = pages_for(sequence.cross_rows) + _own_pages(sequence) - shared
        return needed + (len(self._running) + 1) // 2 <= self._pool.available

    def _admit_next(self) -> Sequence | None:
        if (sequence := self._next_in_line()) is None:
            return None
        shared = self._pool.share(sequence.page_keys)
        # Nothing overtakes a sequence that does not fit, or small ones could starve it.
        if not self._fits(sequence, len(shared)):
            self._pool.release(shared)
            return None
        cross, own = pages_for(sequence.cross_rows), _own_pages(sequence) - len(shared)
        group, queue = next(iter(self._waiting.items()))
        queue.popleft()
        del self._waiting[group]
        if queue:
            self._waiting[group] = queue
        sequence.cross_pages, sequence.pages = self._pool.take(cross), shared + self._pool.take(own)
        sequence.published = len(shared)
        sequence.computed = len(shared) * PAGE_TOKENS
        self._running.append(sequence)
        return sequence

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until `sequence` has its pages. False if that was `sequence` itself."""
        missing = _own_pages(sequence) - len(sequence.pages)
        while missing > self._pool.available:
            youngest = self._running[-1]
            self._stop(youngest)
            queue = self._waiting.pop(youngest.request.group, deque())
            queue.appendleft(youngest)
            self._waiting = {youngest.request.group: queue, **self._waiting}
            self.preemptions += 1
            if youngest is sequence:
                return False
        sequence.pages += self._pool.take(missing)
        return True

    def _publish(self, sequence: Sequence) -> None:
        while sequence.published < min(sequence.computed // PAGE_TOKENS, len(sequence.page_keys)):
            self._pool.publish(sequence.page_keys[sequence.published], sequence.pages[sequence.published])
            sequence.published += 1

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._publish(sequence)
        self._pool.release(sequence.pages + sequence.cross_pages)
        sequence.pages, sequence.cross_pages, sequence.computed = [], [], 0


def _merely_goes_on(work: ScheduledSequence) -> bool:
    """Whether only the model needs to know the token that this work gives."""
    sequence = work.sequence
    is_plain = sequence.width == 1 and not sequence.request.adjusts_logits
    return is_plain and work.needs_token and not work.draft


def _own_pages(sequence: Sequence) -> int:
    return sequence.width * pages_for(len(sequence.tokens) + len(sequence.draft))


def _next_work(sequence: Sequence, budget: int, drafts: int) -> ScheduledSequence:
    positions = max(budget // len(sequence.beams), 1)
    stop = min(sequence.known, sequence.computed + positions)
    spare = 0 if sequence.open_choices else sequence.computed + positions - stop
    return ScheduledSequence(sequence, sequence.computed, stop, sequence.draft[: min(spare, drafts)])
