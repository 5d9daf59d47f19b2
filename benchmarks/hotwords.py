"""What hotwords gain and cost: python -m benchmarks.hotwords MANIFEST

Each line of the manifest needs `audio`, `text`, its `hotwords`, and the `rare_words` that are spoken in it.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jiwer
from whisper_normalizer.english import EnglishTextNormalizer

from stapes import LLM
from stapes.audio.manifest import Clip
from stapes.bench.scoring import error_rate

Row = dict[str, Any]

_CLIENTS = 8
_ROUND_CLIPS = 32  # The settings take turns after so many, so that a change in the machine's load hits all.
_normalise = EnglishTextNormalizer()


def read_rows(manifest: Path) -> list[Row]:
    rows = map(json.loads, manifest.read_text(encoding="utf-8").splitlines())
    return [row | {"audio": manifest.parent / row["audio"]} for row in rows]


def unspoken_words(rows: Sequence[Row], count: int) -> list[str]:
    """Draw from the lists' other words, which no recording has."""
    spoken = {word for row in rows for word in row["text"].lower().split()}
    return random.Random(0).sample(sorted({word for row in rows for word in row["hotwords"]} - spoken), count)


def missed_rare_words(rows: Sequence[Row], texts: Sequence[str]) -> float:
    """The share in percent of the spoken rare words that the alignment does not find right."""
    missed = total = 0
    for row, text in zip(rows, texts, strict=True):
        # The normaliser writes "anna's" as "anna is", of which only the first word is rare.
        rare = {word for term in row["rare_words"] for word in _normalise(term).split()[:1]}
        result = jiwer.process_words(_normalise(row["text"]), _normalise(text))
        for part in result.alignments[0]:
            count = sum(word in rare for word in result.references[0][part.ref_start_idx : part.ref_end_idx])
            total += count
            missed += count if part.type != "equal" else 0
    return 100 * missed / total


def word_error_rate(rows: Sequence[Row], texts: Sequence[str]) -> float:
    return error_rate([Clip(row["audio"], row["text"]) for row in rows], texts)


def transcribe(llm: LLM, rows: Sequence[Row], lists: Sequence[list[str]]) -> list[str]:
    def one(row: Row, hotwords: list[str]) -> str:
        return llm.transcribe(row["audio"], language="en", hotwords=hotwords).text

    with ThreadPoolExecutor(_CLIENTS) as clients:
        return list(clients.map(one, rows, lists))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="every other line; the bonuses were set on 0"
    )
    parser.add_argument("--unspoken", type=int, default=1000, help="the length of the list that nobody says")
    arguments = parser.parse_args()
    rows = read_rows(arguments.manifest)
    unspoken = unspoken_words(rows, arguments.unspoken)
    rows = rows if arguments.half is None else rows[arguments.half :: 2]
    settings = {
        "None": [[] for _ in rows],
        "Each clip's list": [row["hotwords"] for row in rows],
        f"{len(unspoken)} unspoken words": [unspoken for _ in rows],
    }
    texts: dict[str, list[str]] = {name: [] for name in settings}
    seconds = dict.fromkeys(settings, 0.0)
    with LLM(arguments.model) as llm:
        transcribe(llm, rows[:_CLIENTS], [unspoken[:1]] * len(rows[:_CLIENTS]))
        for first in range(0, len(rows), _ROUND_CLIPS):
            part = slice(first, first + _ROUND_CLIPS)
            for name, lists in settings.items():
                start = time.perf_counter()
                texts[name] += transcribe(llm, rows[part], lists[part])
                seconds[name] += time.perf_counter() - start
    print("| Hotwords | Missed rare words % | WER % | Speed |\n|---|---:|---:|---:|")
    for name, own in texts.items():
        figures = missed_rare_words(rows, own), word_error_rate(rows, own), seconds["None"] / seconds[name]
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
