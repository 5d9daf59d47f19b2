"""Writing SubRip, WebVTT and TSV, in each of which a transcript's text stays text."""

import html
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from stapes.speech.subtitles.cues import Cue, label_prefix, make_cues
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.subtitles.units import Unit, one_line
from stapes.speech.transcript import Transcript, speaker_label

# What makes a spreadsheet's cell a formula. Some take the full-width signs too.
_FORMULA = r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"


def to_srt(transcript: Transcript, options: SubtitleOptions) -> str:
    """Write SubRip, with any speaker or channel in brackets before the text."""
    blocks = []
    for number, (start, end, label, lines) in enumerate(_events(transcript, options, _escape_srt), start=1):
        lines[0] = (label_prefix(label) + lines[0]).rstrip()
        blocks.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n" + "\n".join(lines) + "\n\n")
    return "".join(blocks)


def _escape_srt(text: str) -> str:
    """SubRip has no escapes. An invisible joiner keeps players from reading text as a tag or a time."""
    return re.sub(r"([<{]|--(?=>))", "\\1\u2060", text)


def to_vtt(transcript: Transcript, options: SubtitleOptions) -> str:
    """Write WebVTT, with any speaker or channel in a voice tag."""
    blocks = ["WEBVTT\n\n"]
    for start, end, label, lines in _events(transcript, options, lambda text: html.escape(text, quote=False)):
        text = (f"<v {label}>" if label else "") + "\n".join(filter(None, lines))
        blocks.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{text}\n\n")
    return "".join(blocks)


def _clock(milliseconds: int, point: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"


def _events(
    transcript: Transcript, options: SubtitleOptions, escape: Callable[[str], str]
) -> list[tuple[int, int, str | None, list[str]]]:
    """The start, end, label and lines of each block of the file."""
    events = [
        (start, end, cue.label and escape(cue.label), [*_marked_lines(cue, spoken, escape)])
        for cue in make_cues(transcript, options)
        for start, end, spoken in (
            _spoken_units(cue) if options.highlight_words else [(cue.start, cue.end, None)]
        )
    ]
    return sorted(events, key=lambda event: event[0])


def _spoken_units(cue: Cue) -> list[tuple[int, int, Unit | None]]:
    """Divide a cue's time among its words. Each is underlined until the next begins."""
    units = [unit for line in cue.lines for unit in line]
    bounds = [cue.start]
    for unit in units[1:]:
        bounds.append(min(max(unit.start, bounds[-1]), cue.end))
    spans = zip(pairwise([*bounds, cue.end]), units, strict=True)
    return [(start, end, unit) for (start, end), unit in spans if start < end]


def _marked_lines(cue: Cue, spoken: Unit | None, escape: Callable[[str], str]) -> Iterator[str]:
    for line in cue.lines:
        parts = ["", "", ""]  # before, in and after the word that is spoken
        for unit in line:
            if unit is spoken:
                parts[0], parts[1] = parts[0] + unit.space, unit.text
            else:
                parts[2 if parts[1] else 0] += unit.space + unit.text
        before, word, after = map(escape, parts)
        yield (f"{before}<u>{word}</u>{after}" if word else before).lstrip()


def to_tsv(transcript: Transcript) -> str:
    """Write a row for each segment, as openai-whisper does. A fourth column names any speaker or channel."""
    has_labels = any(map(speaker_label, transcript.segments))
    rows = [["start", "end", "text", "speaker"]]
    for segment in transcript.segments:
        times = (str(round(1000 * seconds)) for seconds in (segment.start, segment.end))
        rows.append([*times, _cell(segment.text), _cell(speaker_label(segment) or "")])
    return "".join("\t".join(row if has_labels else row[:3]) + "\n" for row in rows)


def _cell(text: str) -> str:
    text = one_line(text)
    if re.match(_FORMULA, text):
        text = "'" + text
    # A spreadsheet would take off opening quotes, and may split a cell at commas and semicolons as well.
    if re.search(f'^"|[,;](?:"|{_FORMULA})', text):
        text = '"' + text.replace('"', '""') + '"'
    return text
