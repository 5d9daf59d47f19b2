"""A transcript's cues: which sentences share one, and how long each stays on screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from stapes.speech.subtitles.layout import Layout, Line
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.subtitles.units import columns_of, make_units
from stapes.speech.transcript import Segment, Transcript, Word, speaker_label, written_language
from stapes.speech.words import ends_sentence, takes_space

_MIN_CUE_MS = 1000  # A shorter cue is gone before it is noticed.
# A sentence goes on across a pause up to this long. After a longer one, its words would show too early.
_MAX_PAUSE_SECONDS = 2.0


@dataclass
class Cue:
    start: int  # milliseconds
    end: int
    lines: list[Line]
    label: str | None


def label_prefix(label: str | None) -> str:
    """How SubRip shows a label. WebVTT leaves the same room, as some players show it there too."""
    return f"[{label}] " if label else ""


def make_cues(transcript: Transcript, options: SubtitleOptions) -> list[Cue]:
    """Only the cues of different channels overlap."""
    cues: list[Cue] = []
    by_channel = sorted(transcript.segments, key=lambda segment: segment.channel or 0)
    for _, segments in groupby(by_channel, lambda segment: segment.channel):
        own: list[Cue] = []
        for opening, words in _passages([*segments], transcript, options):
            for lines in _layout(opening, words, transcript, options).cues():
                units = [unit for line in lines for unit in line]
                own.append(Cue(units[0].start, units[-1].end, lines, speaker_label(opening)))
        own.sort(key=lambda cue: cue.start)  # Where a call's sides were merged, one may speak amid the other.
        _set_times(own, int(transcript.duration * 1000), options)
        cues += own
    return sorted(cues, key=lambda cue: cue.start)


def _layout(opening: Segment, words: list[Word], transcript: Transcript, options: SubtitleOptions) -> Layout:
    units = make_units(words, written_language(transcript.task, opening.language), options.max_line_width)
    return Layout(units, columns_of(label_prefix(speaker_label(opening))), options)


def _passages(
    segments: Sequence[Segment], transcript: Transcript, options: SubtitleOptions
) -> Iterator[tuple[Segment, list[Word]]]:
    """Join a sentence's segments. A sentence that would be gone too soon shares its cue with the next."""
    opening, words = segments[0], list(segments[0].words)
    for segment in segments[1:]:
        first, *others = segment.words
        # A window's first word need not begin with a space.
        language = written_language(transcript.task, segment.language)
        space = " " if takes_space(words[-1].word, language) else ""
        following = [replace(first, word=space + first.word), *others]
        if speaker_label(opening) != speaker_label(segment) or segment.end < words[-1].start:
            joins = False
        elif not ends_sentence(words[-1].word):
            joins = segment.start - words[-1].end <= _MAX_PAUSE_SECONDS
        else:
            columns = columns_of(label_prefix(speaker_label(opening)) + "".join(w.word for w in words))
            available = 1000 * (segment.start - opening.start)
            joins = available < _MIN_CUE_MS or (
                available < _reading_ms(columns, options)
                and _layout(opening, words + following, transcript, options).is_one_cue
            )
        if joins:
            words += following
        else:
            yield opening, words
            opening, words = segment, list(segment.words)
    yield opening, words


def _reading_ms(columns: int, options: SubtitleOptions) -> int:
    return math.ceil(1000 * columns / options.max_chars_per_second)


def _set_times(cues: list[Cue], duration: int, options: SubtitleOptions) -> None:
    """Stretch each cue into the pause after it, and if that is not enough, into what is left before it."""
    # Players drop a cue that has no length, so each gets at least a millisecond of its own.
    for before, cue in pairwise(cues):
        cue.start = max(cue.start, before.start + 1)
    limit, longest = max(duration, len(cues)), max(int(1000 * options.max_cue_seconds), 1)
    reading_times = [min(_reading_ms(_columns(cue), options), longest) for cue in cues]
    for cue, reading in zip(reversed(cues), reversed(reading_times), strict=True):
        cue.start = min(cue.start, limit - 1)
        cue.end = min(max(cue.end, cue.start + max(reading, _MIN_CUE_MS)), cue.start + longest, limit)
        limit = cue.start
    free_from = 0
    for cue, reading in zip(cues, reading_times, strict=True):
        cue.start = max(min(cue.start, cue.end - reading), free_from)
        free_from = cue.end


def _columns(cue: Cue) -> int:
    """All that there is to read. A line's end counts as a space."""
    lines = (
        sum(len(unit.space) + unit.columns for unit in line) - len(line[0].space)
        for line in cue.lines
        if line
    )
    return columns_of(label_prefix(cue.label)) + sum(lines) + len(cue.lines) - 1
