"""Speech that is always at hand: the package's own probe clips."""

import io
import re
import wave
from pathlib import Path

import numpy as np
import pytest

from stapes.engine.probe import probe_clips

RIVER, DOOR, KEYS, TRAIN = probe_clips()
CAMPPLUS = Path(__file__).parents[1] / ".venv/senko/senko/models/speech_campplus_sv_zh_en_16k-common_advanced"
needs_campplus = pytest.mark.skipif(not CAMPPLUS.exists(), reason="needs CAM++, which `make test` unpacks")


def samples_of(clip):
    return np.frombuffer(clip.pcm(480000), np.float32)


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def wav_bytes(samples, rate=16000, channels=1):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((np.asarray(samples) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def long_speech(rounds):
    """About 16 s a round, in which "river", "door" and "kitchen" are each said once."""
    pause = np.zeros(12000, np.float32)
    return np.concatenate([x for clip in (RIVER, DOOR, KEYS) for x in (samples_of(clip), pause)] * rounds)


def dialogue():
    """One voice says RIVER, a much deeper one KEYS, and the first DOOR."""
    keys, pause = samples_of(KEYS), np.zeros(8000, np.float32)
    deeper = np.interp(np.arange(0, len(keys), 0.75), np.arange(len(keys)), keys).astype(np.float32)
    return np.concatenate([samples_of(RIVER), pause, deeper, pause, samples_of(DOOR)])
