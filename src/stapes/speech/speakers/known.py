"""Naming a transcript's speakers, by comparing their voices with short recordings of known people."""

import asyncio
import math
from dataclasses import replace

import numpy as np

from stapes.audio.chunking import Span
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import InvalidRequestError
from stapes.speech.speakers.diarization import (
    SpeakerEmbedder,
    Vectors,
    embed_voices,
    similarities,
    voice_clips,
)
from stapes.speech.transcript import Transcript, Word, speaker_letter

# The cosine between two mean voices from which they count as one person. With one utterance on each side,
# from LibriSpeech's test-other, it accepts 26 of 30 true pairs and 3 of 870 pairs of strangers.
_SAME_PERSON = 0.75
# A voice is averaged over at most this many clips, so that naming costs the same for any length of recording.
_MAX_CLIPS = 32
_MIN_CLIP_SAMPLES = SAMPLE_RATE // 2  # A shorter clip says too little of a voice.


async def known_voice(reference: Recording, embedder: SpeakerEmbedder) -> Vectors:
    """Return the unit vector of the one person who speaks in `reference`."""
    all_of_it = Word(word="", start=0, end=reference.duration, probability=1, token_count=0)
    if (voice := await _mean_voice(reference, [all_of_it], embedder)) is None:
        raise InvalidRequestError("it holds too little speech; give 2 to 10 seconds")
    return voice


async def with_names(
    transcript: Transcript, recording: Recording, embedder: SpeakerEmbedder, known: dict[str, Vectors]
) -> Transcript:
    """Name the speakers who sound like one of `known`, and warn of each name that fits nobody."""
    words: dict[str, list[Word]] = {}
    for segment in transcript.segments:
        words.setdefault(speaker_letter(segment), []).extend(segment.words)
    voices = {}
    for letter, speaker_words in words.items():
        if (voice := await _mean_voice(recording, speaker_words, embedder)) is not None:
            voices[letter] = voice
    names = match_voices(voices, known)
    warnings = [f"no speaker sounds like {name!r}" for name in known if name not in names.values()]
    # A known person may be called "A", and a stranger must not pass for them.
    for letter in words.keys() - names.keys():
        names[letter] = letter
        while names[letter] in known:
            names[letter] += "'"
    return replace(transcript, speaker_names=names, warnings=transcript.warnings + warnings)


def match_voices(voices: dict[str, Vectors], known: dict[str, Vectors]) -> dict[str, str]:
    """Pair the keys of `voices` with those of `known`, the most alike first, and each at most once."""
    pairs = [
        (float(similarities(voice[None], reference[None])[0, 0]), letter, name)
        for letter, voice in voices.items()
        for name, reference in known.items()
    ]
    names: dict[str, str] = {}
    for similarity, letter, name in sorted(pairs, reverse=True):
        if similarity >= _SAME_PERSON and letter not in names and name not in names.values():
            names[letter] = name
    return names


async def _mean_voice(recording: Recording, words: list[Word], embedder: SpeakerEmbedder) -> Vectors | None:
    """Average the clips that are centred in `words`. Others of the same stretch may be another speaker's."""
    starts = np.array([word.start * SAMPLE_RATE for word in words])
    ends = np.array([word.end * SAMPLE_RATE for word in words])

    def own_clips() -> list[Span]:
        return [
            (start, stop)
            for start, stop in voice_clips(recording, words)
            if stop - start >= _MIN_CLIP_SAMPLES
            and ((starts <= (start + stop) / 2) & ((start + stop) / 2 <= ends)).any()
        ]

    if not (clips := await asyncio.to_thread(own_clips)):
        return None
    stride = math.ceil(len(clips) / _MAX_CLIPS)
    total = (await embed_voices(embedder, recording, clips[::stride])).sum(0)
    return np.asarray(total / np.linalg.norm(total), np.float32)
