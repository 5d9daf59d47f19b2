"""Naming a transcript's speakers, by comparing their voices with short recordings of known people."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stapes.audio.chunking import AudioChunk, SpeechFilter
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import InvalidRequestError
from stapes.speech.speakers.turns import speech_around
from stapes.speech.speakers.voices import SCALES, SpeakerModels, Vectors, embed_voices, similarities, unit
from stapes.speech.transcript import Transcript, Word, speaker_letter

_UNBROKEN = SpeechFilter(padding_ms=0, silence_ms=250)
_CLIP_SAMPLES = 3 * SAMPLE_RATE
# A voice is averaged over at most this many clips, so that naming costs the same for any length of recording.
_MAX_CLIPS = 16
_MIN_SAMPLES = SAMPLE_RATE // 2  # Less says too little of a voice.


async def known_voice(reference: Recording, models: SpeakerModels) -> Vectors:
    """Return the unit vector of the one person who speaks in `reference`."""
    if (voice := await _mean_voice(AudioChunk.spoken(reference, 0, _UNBROKEN), models)) is None:
        raise InvalidRequestError("it holds too little speech; give 2 to 10 seconds")
    return voice


async def with_names(
    transcript: Transcript, recording: Recording, models: SpeakerModels, known: dict[str, Vectors]
) -> Transcript:
    """Name the speakers who sound like one of `known`, and warn of each name that fits nobody."""
    words: dict[str, list[Word]] = {}
    for segment in transcript.segments:
        words.setdefault(speaker_letter(segment), []).extend(segment.words)
    voices = {}
    for letter, own in words.items():
        if (voice := await _mean_voice(speech_around(recording, own, 0), models)) is not None:
            voices[letter] = voice
    names = match_voices(voices, known, SCALES[(await models.load()).voice_model].same_person)
    warnings = [f"no speaker sounds like {name!r}" for name in known if name not in names.values()]
    # A known person may be called "A", and a stranger must not pass for them.
    for letter in (words.keys() - names.keys()) & known.keys():
        names[letter] = letter
        while names[letter] in known:
            names[letter] += "'"
    segments = [replace(each, speaker_name=names.get(speaker_letter(each))) for each in transcript.segments]
    return replace(transcript, segments=segments, warnings=transcript.warnings + warnings)


def match_voices(voices: dict[str, Vectors], known: dict[str, Vectors], min_cosine: float) -> dict[str, str]:
    """Pair the keys of `voices` with those of `known`, the most alike first, and each at most once."""
    pairs = [
        (float(similarities(voice[None], reference[None])[0, 0]), letter, name)
        for letter, voice in voices.items()
        for name, reference in known.items()
    ]
    names: dict[str, str] = {}
    for similarity, letter, name in sorted(pairs, reverse=True):
        if similarity >= min_cosine and letter not in names and name not in names.values():
            names[letter] = name
    return names


async def _mean_voice(speech: AudioChunk, models: SpeakerModels) -> Vectors | None:
    if speech.num_samples < _MIN_SAMPLES:
        return None
    count = math.ceil(speech.num_samples / _CLIP_SAMPLES)
    clips = list(pairwise(np.linspace(0, speech.num_samples, count + 1).astype(int).tolist()))
    return unit((await embed_voices(models, speech, clips[:: math.ceil(count / _MAX_CLIPS)])).sum(0))
