"""Real recordings that lie beside the checkout. Tests that need them skip when they are absent."""

import json
from pathlib import Path

import pytest

SPEECH = Path(__file__).resolve().parents[2] / "shared" / "speech"

needs_speech = pytest.mark.skipif(not SPEECH.is_dir(), reason="../shared/speech is not present")


def manifest(name):
    """The rows of a manifest such as "librispeech/clips32.jsonl", with `audio` as an absolute path."""
    path = SPEECH / name
    if not path.exists():
        return []
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return [row | {"audio": path.parent / row["audio"]} for row in rows]
