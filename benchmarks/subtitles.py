"""Faults in subtitles, as pysubs2 reads them: python -m benchmarks.subtitles TRANSCRIPT.json..."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import pysubs2

from stapes.speech.formats import render
from stapes.speech.saved import read_verbose_json
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.subtitles.units import columns_of
from stapes.speech.transcript import Transcript

# Some subtitles cannot avoid these: speech may be faster than reading, and a sentence may be one word.
UNAVOIDABLE = ("cues", "too fast", "with a lone word in a line")


def count_faults(transcript: Transcript, **options: Any) -> Counter[str]:
    """Check the SubRip of a transcript with one channel. The count of all `cues` is included."""
    limits = SubtitleOptions.parse(options)
    cues = pysubs2.SSAFile.from_string(render(transcript, "srt", **options), format_="srt").events
    counts = Counter(cues=len(cues))
    ends = [0, *(cue.end for cue in cues)]
    starts = [*(cue.start for cue in cues), int(1000 * transcript.duration)]
    spoken = []
    for cue, free_from, free_until in zip(cues, ends, starts[1:], strict=False):
        lines = cue.plaintext.split("\n")
        text = cue.plaintext.partition("] ")[2] if cue.plaintext.startswith("[Speaker") else cue.plaintext
        spoken.append(text)
        is_fast = 1000 * columns_of(" ".join(lines)) > limits.max_chars_per_second * cue.duration
        can_grow = cue.duration < int(1000 * limits.max_cue_seconds) and cue.duration < free_until - free_from
        counts["too fast"] += is_fast
        counts["too fast beside free time"] += is_fast and can_grow
        counts["too wide"] += max(map(columns_of, lines)) > limits.max_line_width
        counts["too many lines"] += len(lines) > limits.max_line_count
        counts["too long"] += cue.duration > 1000 * limits.max_cue_seconds
        counts["overlapping or empty"] += cue.start < free_from or cue.duration <= 0
        counts["with a lone word in a line"] += len(lines) > 1 and any(
            " " not in line for line in text.split("\n")
        )
    counts["files with other words"] += " ".join(spoken).split() != transcript.text.split()
    return +counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="verbose_json with words")
    transcripts = (read_verbose_json(path.read_bytes()) for path in parser.parse_args().files)
    for name, count in sum(map(count_faults, transcripts), Counter[str]()).items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
