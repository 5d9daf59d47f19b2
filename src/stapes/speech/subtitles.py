"""SubRip and WebVTT files, in cues short enough to read."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from unicodedata import category, east_asian_width

from stapes.speech.transcript import Segment, Transcript, Word, speaker_label
from stapes.speech.words import takes_space

_CLAUSE_END = re.compile("[,;:\u3001\uff0c\u060c]\\W*$")


@dataclass(frozen=True)
class CuePolicy:
    """The shape of a cue, after common subtitling practice. A cue has at most two lines."""

    line_columns: int = 42
    max_seconds: float = 7.0
    min_seconds: float = 1.0  # a shorter cue is gone before it can be read
    # What a cut at a comma or a pause is worth, in columns, against having both sides equally long.
    clause_bonus: int = 24
    pause_bonus_per_second: int = 40
    max_pause_seconds: float = 0.5  # a longer pause is worth no more


CUES = CuePolicy()


@dataclass
class _Cue:
    start: int  # milliseconds
    end: int
    lines: list[str]
    channel: int | None
    label: str | None


def to_srt(transcript: Transcript) -> str:
    """Write SubRip, with any speaker or channel in brackets before the text."""
    blocks = []
    for number, cue in enumerate(_cues(transcript), start=1):
        # SubRip has no escapes. An invisible joiner keeps players from reading text as a tag or a time.
        text = re.sub(r"([<{]|--(?=>))", "\\1\u2060", "\n".join(cue.lines))
        who = f"[{cue.label}] " if cue.label else ""
        blocks.append(f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{who}{text}\n\n")
    return "".join(blocks)


def to_vtt(transcript: Transcript) -> str:
    """Write WebVTT, with any speaker or channel in a voice tag."""
    blocks = ["WEBVTT\n\n"]
    for cue in _cues(transcript):
        text = html.escape("\n".join(cue.lines), quote=False)
        voice = f"<v {cue.label}>" if cue.label else ""
        blocks.append(f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{voice}{text}\n\n")
    return "".join(blocks)


def _clock(milliseconds: int, point: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"


def _cues(transcript: Transcript) -> list[_Cue]:
    """Make the cues. Only those of different channels overlap, and a short one stays up longer if it can."""
    cues = sorted(
        (cue for first, words in _sentences(transcript) for cue in _split(words, first)),
        key=lambda cue: cue.start,
    )
    following: dict[int | None, _Cue] = {}
    kept = []
    for cue in reversed(cues):
        after = following.get(cue.channel)
        limit = after.start if after else int(transcript.duration * 1000)
        cue.end = min(max(cue.end, cue.start + round(CUES.min_seconds * 1000)), limit)
        if cue.end <= cue.start and after:  # Players drop a cue that has no length.
            after.lines[:0] = cue.lines
            continue
        cue.start = max(min(cue.start, cue.end - 1), 0)
        following[cue.channel] = cue
        kept.append(cue)
    return kept[::-1]


def _sentences(transcript: Transcript) -> list[tuple[Segment, list[Word]]]:
    """Pair each segment with its words. One that would be gone too soon takes the next one's too."""
    sentences: list[tuple[Segment, list[Word]]] = []
    latest: dict[int | None, tuple[Segment, list[Word]]] = {}
    for segment in transcript.segments:
        opening, before = latest.get(segment.channel, (segment, []))
        is_too_brief = bool(before) and segment.start - before[0].start < CUES.min_seconds
        if is_too_brief and opening.speaker == segment.speaker:
            first = segment.words[0]
            # A window's first word need not begin with a space.
            space = " " if takes_space(before[-1].word, segment.language) else ""
            before += [replace(first, word=space + first.word), *segment.words[1:]]
        else:
            latest[segment.channel] = segment, list(segment.words)
            sentences.append(latest[segment.channel])
    return sentences


def _split(sentence: list[Word], segment: Segment) -> Iterator[_Cue]:
    """Cut a sentence in two again and again, until each part fits a cue."""
    pending = [sentence]
    while pending:
        words = pending.pop()
        lines = _lines(words)
        fits = (
            max(map(_columns, lines)) <= CUES.line_columns
            and words[-1].end - words[0].start <= CUES.max_seconds
        )
        if not fits and len(words) > 1:
            cut = _best_cut(words)
            pending += [words[cut:], words[:cut]]
        elif any(lines):
            yield _Cue(
                round(words[0].start * 1000),
                round(words[-1].end * 1000),
                list(filter(None, lines)),
                segment.channel,
                speaker_label(segment),
            )


def _lines(words: list[Word]) -> list[str]:
    """Lay words out in one line, or in two that are as even as they can be."""
    if len(words) == 1 or _columns(_text(words)) <= CUES.line_columns:
        return [_text(words)]
    widths = [_columns(word.word) for word in words]
    cut = min(range(1, len(words)), key=lambda i: abs(2 * sum(widths[:i]) - sum(widths)))
    return [_text(words[:cut]), _text(words[cut:])]


def _best_cut(words: list[Word]) -> int:
    """Choose the word before which to cut: near the middle, and at a comma or a pause if there is one."""
    widths = [_columns(word.word) for word in words]

    def cost(index: int) -> float:
        pause = min(words[index].start - words[index - 1].end, CUES.max_pause_seconds)
        bonus = CUES.pause_bonus_per_second * pause
        if _CLAUSE_END.search(words[index - 1].word):
            bonus += CUES.clause_bonus
        return abs(sum(widths[:index]) - sum(widths) / 2) - bonus

    return min(range(1, len(words)), key=cost)


def _text(words: list[Word]) -> str:
    # A line end in the text would end the cue.
    return " ".join("".join(word.word for word in words).replace("\0", "").split())


def _columns(text: str) -> int:
    """Measure text on a screen, where a wide character takes two columns and a combining mark none."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if category(c) != "Mn")
