"""How many words get the wrong speaker: python -m benchmarks.speakers MANIFEST...

Each line of a manifest needs `audio` and `turns`, a list of objects with `speaker` and `text`.
"""

import argparse
import re
from collections import Counter
from difflib import SequenceMatcher
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from benchmarks.hotwords import Row, read_rows
from stapes import LLM, Transcript

_MIN_RUN = 3  # Fewer words may match the reference by chance.
_SHORT_TURN_WORDS = 2


class Score(NamedTuple):
    words: int
    wrong: int
    short_words: int  # of turns such as "Yes", also outside the runs
    short_wrong: int
    has_right_count: bool


def _plain(word: str) -> str:
    return re.sub(r"\W", "", word.lower())


def score(row: Row, transcript: Transcript) -> Score:
    """Score the runs of words that both texts have, under the best naming of the speakers."""
    turns = [(turn["speaker"], [*filter(None, map(_plain, turn["text"].split()))]) for turn in row["turns"]]
    said = [(word, name, len(words) <= _SHORT_TURN_WORDS) for name, words in turns for word in words]
    heard = [
        (_plain(word.word), segment.speaker) for segment in transcript.segments for word in segment.words
    ]
    matcher = SequenceMatcher(None, [each[0] for each in said], [each[0] for each in heard], autojunk=False)
    pairs, short = Counter(), []
    for first_said, first_heard, size in matcher.get_matching_blocks():
        for (_, name, is_short), (_, label) in zip(
            said[first_said:][:size], heard[first_heard:], strict=False
        ):
            pairs[name, label] += size >= _MIN_RUN
            short += [(name, label)] * is_short
    names, labels = sorted({name for name, _ in turns}), {label for _, label in heard}
    namings = (
        set(zip(names, order, strict=True))
        for order in permutations(range(max(len(names), len(labels))), len(names))
    )
    best = max(namings, key=lambda naming: sum(pairs[pair] for pair in naming))
    wrong = sum(count for pair, count in pairs.items() if pair not in best)
    short_wrong = sum(pair not in best for pair in short)
    return Score(pairs.total(), wrong, len(short), short_wrong, len(labels) == len(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--spk-model")
    arguments = parser.parse_args()
    rows = [row for manifest in arguments.manifests for row in read_rows(manifest)]
    with LLM(arguments.model, **({"spk_model": arguments.spk_model} if arguments.spk_model else {})) as llm:
        transcripts = llm.transcribe([row["audio"] for row in rows], language="en", spk=True)
    scores = list(map(score, rows, transcripts))
    print("| Recordings | Words | Wrong speaker % | Right count | Wrong in short turns |")
    print("|---|---:|---:|---:|---:|")
    for name, part in (("All", scores), ("Tuning half", scores[::2]), ("Other half", scores[1::2])):
        words, wrong, short_words, short_wrong, counted = map(sum, zip(*part, strict=True))
        figures = f"{100 * wrong / words:.2f} | {counted} of {len(part)} | {short_wrong} of {short_words}"
        print(f"| {name} | {words} | {figures} |")


if __name__ == "__main__":
    main()
