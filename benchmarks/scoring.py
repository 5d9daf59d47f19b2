"""Manifests of transcribed clips, and the word error rate measured on them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jiwer
from whisper_normalizer.english import EnglishTextNormalizer


@dataclass(frozen=True)
class Clip:
    audio: Path
    text: str
    duration: float  # seconds


def load_manifest(path: str | Path) -> list[Clip]:
    """Read JSON Lines with `audio` (relative to the manifest), `text` and `duration`."""
    manifest = Path(path)
    clips = []
    for number, line in enumerate(manifest.read_text(encoding="utf-8").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            clips.append(Clip(manifest.parent / row["audio"], row["text"], float(row["duration"])))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{manifest}, line {number}: expected a JSON object with audio, text and duration ({error!r})"
            ) from error
    return clips


def word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Word edits per hundred reference words, after Whisper's English normaliser.

    Edits are pooled over all clips, so that a short clip weighs no more than its words.
    """
    if len(references) != len(hypotheses):
        raise ValueError(f"{len(references)} references but {len(hypotheses)} hypotheses")
    normalise = EnglishTextNormalizer()
    expected = [normalise(text) for text in references]
    if not any(text.strip() for text in expected):
        raise ValueError("the references hold no words")
    return 100 * jiwer.wer(expected, [normalise(text) for text in hypotheses])
