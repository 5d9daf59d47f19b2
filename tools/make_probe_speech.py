"""Synthesise the probe clips that ship in `src/stapes/engine/probe`.

Run it in an environment of its own, with `piper-tts`, `av` and `huggingface_hub` installed. The voice was
trained from scratch on LJ Speech, which is in the public domain. Piper's own randomness is off and the added
noise is seeded, so that a second run gives the same clips.
"""

import json
import wave
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

FOLDER = Path(__file__).resolve().parents[1] / "src" / "stapes" / "engine" / "probe"
VOICE = "en_US-ljspeech-medium"
RATE = 16000
MARGIN_SECONDS = 0.2

# Text and signal-to-noise ratio in decibels. Every clip has some noise, since no microphone gives pure zeros.
CLIPS = [
    (
        "We walked down to the river after lunch, and the children played on the wet grass until it began "
        "to get dark.",
        45,
    ),
    ("Please close the front door.", 45),
    ("She left her keys on the kitchen table and had to go all the way home for them.", 15),
    (
        "The train was late again this morning, so I bought a cup of coffee and called my brother to ask "
        "about his new job and the house he wants to buy.",
        45,
    ),
]


def load_voice() -> PiperVoice:
    model, config = (
        hf_hub_download("rhasspy/piper-voices", f"en/en_US/ljspeech/medium/{VOICE}{suffix}")
        for suffix in (".onnx", ".onnx.json")
    )
    return PiperVoice.load(model, config)


def speak(voice: PiperVoice, text: str) -> np.ndarray:
    """The text as 16 kHz samples, from its first sound to its last."""
    config = SynthesisConfig(length_scale=1.15, noise_scale=0.0, noise_w_scale=0.0, volume=0.7)
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, config)])
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
    frame.sample_rate = voice.config.sample_rate
    resampler = av.AudioResampler(rate=RATE)
    speech = np.concatenate([f.to_ndarray()[0] for f in resampler.resample(frame) + resampler.resample(None)])
    audible = np.flatnonzero(np.abs(speech) > 0.003)
    return speech[audible[0] : audible[-1] + 1]


def main() -> None:
    voice = load_voice()
    rows = []
    for index, (text, decibels) in enumerate(CLIPS):
        speech = speak(voice, text)
        clip = np.pad(speech, round(MARGIN_SECONDS * RATE))
        clip += np.random.default_rng(index).normal(0, speech.std() * 10 ** (-decibels / 20), len(clip))
        with wave.open(str(FOLDER / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.round(clip.clip(-1, 1) * 32767).astype("<i2").tobytes())
        rows.append({"audio": f"{index}.wav", "text": text, "voice": VOICE})
        print(f"{index}.wav: {len(clip) / RATE:.2f} s")
    (FOLDER / "clips.json").write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
