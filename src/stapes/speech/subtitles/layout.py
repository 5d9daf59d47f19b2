"""Cutting a passage into cues, and each cue into lines."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.subtitles.units import Unit

Line = Sequence[Unit]

# In columns, like the worth of a break. A word alone in a cue or a line is the last resort.
_LONE_WORD_COST = 100
# A cue too many costs this much. So a sentence may take one more, to break at its commas.
_EXTRA_CUE_COST = 8


class Layout:
    """Lays out the units of one passage. `label` is the width of what each cue begins with."""

    def __init__(self, units: Sequence[Unit], label: int, options: SubtitleOptions) -> None:
        self._units, self._label, self._options = units, label, options
        self._edges = [0, *accumulate(len(unit.space) + unit.columns for unit in units)]
        self._line_ends = [self._line_end(first, 0) for first in range(len(units))] + [len(units)]
        self._cue_ends = [self._cue_end(first) for first in range(len(units))]
        # The fewest cues that the units take from each one on.
        self._cues_left = [0] * (len(units) + 1)
        for first in reversed(range(len(units))):
            self._cues_left[first] = 1 + self._cues_left[self._cue_ends[first]]

    @property
    def is_one_cue(self) -> bool:
        return self._cues_left[0] <= 1

    def cues(self) -> Iterator[list[Line]]:
        """Each cue's lines. The first is empty if only the label fits there."""
        first = 0
        while first < len(self._units):
            stop = self._best_cue_end(first)
            yield self._lines(first, stop)
            first = stop

    def _columns(self, first: int, stop: int) -> int:
        return self._edges[stop] - self._edges[first] - len(self._units[first].space)

    def _line_end(self, first: int, indent: int) -> int:
        """The end of the longest line from `first`. A word that fits no line has one to itself."""
        last = min(first + (self._options.max_words_per_line or len(self._units)), len(self._units))
        stop = first
        while stop < last and indent + self._columns(first, stop + 1) <= self._options.max_line_width:
            stop += 1
        if stop == first and (not indent or self._options.max_line_count == 1):
            return first + 1
        return stop

    def _reach(self, first: int, lines: int) -> int:
        """The end of so many full lines without a label."""
        for _ in range(lines):
            first = self._line_ends[first]
        return first

    def _cue_end(self, first: int) -> int:
        stop = self._reach(self._line_end(first, self._label), self._options.max_line_count - 1)
        latest = self._units[first].start + 1000 * self._options.max_cue_seconds
        while stop > first + 1 and self._units[stop - 1].end > latest:
            stop -= 1
        return stop

    def _best_cue_end(self, first: int) -> int:
        end, count = len(self._units), self._cues_left[first]
        if count == 1:
            return end
        even = self._columns(first, end) / count

        def cost(stop: int) -> float:
            uneven = abs(self._columns(first, stop) - even) / self._options.max_line_count
            extra = _EXTRA_CUE_COST * (self._cues_left[stop] + 1 - count)
            lone = _LONE_WORD_COST * ((stop - first == 1) + (self._cue_ends[stop] - stop == 1))
            return uneven + extra + lone - self._units[stop].break_worth

        return min(range(first + 1, self._cue_ends[first] + 1), key=cost)

    def _lines(self, first: int, stop: int) -> list[Line]:
        """As few lines as hold the cue, each as long as the others but for the sake of a good break."""
        lines: list[Line] = []
        indent = self._label
        while (longest := self._line_end(first, indent)) < stop:
            cut = self._best_line_end(first, longest, stop, indent) if longest > first else first
            lines.append(self._units[first:cut])
            first, indent = cut, 0
        return [*lines, self._units[first:stop]]

    def _best_line_end(self, first: int, longest: int, stop: int, indent: int) -> int:
        later = next(n for n in range(1, self._options.max_line_count) if self._reach(longest, n) >= stop)
        even = (indent + self._columns(first, stop)) / (later + 1)

        def cost(cut: int) -> float:
            lone = _LONE_WORD_COST * ((cut - first == 1) + (stop - cut == 1))
            # A pause counts for less here, as both lines are on screen together.
            return abs(indent + self._columns(first, cut) - even) + lone - self._units[cut].break_worth / 2

        return min(
            (cut for cut in range(first + 1, longest + 1) if self._reach(cut, later) >= stop), key=cost
        )
