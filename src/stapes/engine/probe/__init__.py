"""A little synthetic speech, for the warm-up and the self-check. tools/make_probe_speech.py makes it."""

import json
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class ProbeClip:
    path: Path
    text: str

    def pcm(self, max_samples: int) -> bytes:
        """Its first samples, as `Audio` takes them."""
        with wave.open(str(self.path)) as file:
            integers = np.frombuffer(file.readframes(max_samples), "<i2")
        return bytes(integers.astype(np.float32) / 32768)


def probe_clips() -> list[ProbeClip]:
    folder = Path(__file__).parent
    return [
        ProbeClip(folder / row["audio"], row["text"])
        for row in json.loads((folder / "clips.json").read_text())
    ]
