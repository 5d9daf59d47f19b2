"""Word starts beside a corpus's own: python -m benchmarks.meeting_times MANIFEST...

Each line of a manifest needs `words`, a list of objects with `word` and `start`.
"""

import argparse
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np

from stapes import LLM
from stapes.audio.manifest import read_manifest
from stapes.config.engine import DEFAULT_MODEL
from stapes.speech.words import letters_of

CLOSE_SECONDS, FAR_SECONDS = 0.1, 0.5
# The AMI corpus's README warns that these two meetings have incomplete or wrong times.
DOUBTED = ("EN2002a", "EN2003a")

TimedWords = Sequence[tuple[str, float]]


def start_errors(found: TimedWords, wanted: TimedWords) -> list[float]:
    """How late each word starts, of those that both texts have in the same order."""
    ours, theirs = ([letters_of(word) for word, _ in words] for words in (found, wanted))
    return [
        found[first + offset][1] - wanted[first_wanted + offset][1]
        for first, first_wanted, size in SequenceMatcher(
            None, ours, theirs, autojunk=False
        ).get_matching_blocks()
        for offset in range(size)
    ]


def table_row(name: str, errors: Sequence[float]) -> str:
    distances = np.abs(errors).round(3)
    close, far = np.mean(distances <= CLOSE_SECONDS), np.mean(distances > FAR_SECONDS)
    return f"| {name} | {len(errors)} | {close:.1%} | {far:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()

    lines = [
        line
        for manifest in arguments.manifests
        for line in read_manifest(manifest)
        if line.fields.get("words") and line.fields.get("meeting") not in DOUBTED
    ]
    with LLM(arguments.model) as llm:
        transcripts = llm.transcribe([line.audio for line in lines], language="en")
    print(f"| Recording | Words | Within {CLOSE_SECONDS} s | Over {FAR_SECONDS} s |\n|---|---:|---:|---:|")
    all_errors = []
    for line, transcript in zip(lines, transcripts, strict=True):
        wanted = [(word["word"], word["start"]) for word in line.fields["words"]]
        if errors := start_errors([(word.word, word.start) for word in transcript.words], wanted):
            print(table_row(line.audio.stem, errors))
            all_errors += errors
    print(table_row("All", all_errors))


if __name__ == "__main__":
    main()
