"""A little synthetic speech, for the warm-up and the self-check. tools/make_probe_speech.py makes it."""

import json
import wave
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stapes.models.prompt import Pauses

# A degraded clip is slowed to a man's pitch, made quieter, and has noise and a second's pause before it.
_SPEED, _GAIN, _NOISE_LEVEL, _PAUSE_SAMPLES = 0.8, 0.5, 0.01, 16000


@dataclass(frozen=True)
class ProbeClip:
    path: Path
    text: str
    degraded: bool = False

    def pcm(self, max_samples: int) -> bytes:
        """Its first samples, as `Audio` takes them."""
        with wave.open(str(self.path)) as file:
            samples = np.frombuffer(file.readframes(max_samples), "<i2") / 32768
        if self.degraded:
            slowed = np.interp(np.arange(0, len(samples), _SPEED), np.arange(len(samples)), samples)
            samples = np.pad(_GAIN * slowed, (_PAUSE_SAMPLES, 0))[:max_samples]
            samples += np.random.RandomState(0).normal(0, _NOISE_LEVEL, len(samples))
        return bytes(samples.astype(np.float32))

    @property
    def pauses(self) -> Pauses | None:
        return ((0, _PAUSE_SAMPLES),) if self.degraded else None


def probe_clips() -> list[ProbeClip]:
    folder = Path(__file__).parent
    return [
        ProbeClip(folder / row["audio"], row["text"])
        for row in json.loads((folder / "clips.json").read_text())
    ]


def degraded_clips() -> list[ProbeClip]:
    """The same clips, made more like a call. Clean ones would flatter constants that come from one."""
    return [replace(clip, degraded=True) for clip in probe_clips()]
