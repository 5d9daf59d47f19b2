"""The interface to the two speaker models, and what the vectors of each voice model are like."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import AudioChunk, Span
from stapes.audio.recording import Samples
from stapes.models.speaker.config import SpeakerSetup, VoiceModel
from stapes.speech.recognizers.level import levelled_samples

Vectors = NDArray[np.float32]

_CLIPS_PER_REQUEST = 32  # bounds the audio in memory


@dataclass(frozen=True, kw_only=True)
class VoiceScale:
    """How to read the cosines of one voice model."""

    noise_seconds: float  # the length of a clip whose vector is half noise
    # The mean cosine of two groups of clips, corrected for that noise, from which they are one speaker.
    # Raising it splits speakers, and lowering it merges them.
    same_speaker: float
    spread: float  # about how far that cosine lies above those of strangers
    same_person: float  # the cosine of two mean voices from which they count as one person across recordings


SCALES: dict[VoiceModel, VoiceScale] = {
    "campplus": VoiceScale(noise_seconds=0.8, same_speaker=0.63, spread=0.3, same_person=0.5),
    "resemblyzer": VoiceScale(noise_seconds=0.4, same_speaker=0.82, spread=0.15, same_person=0.75),
}


class SpeakerModels(Protocol):
    """A voice model, and a segmentation model."""

    def check(self) -> None:
        """Raise InvalidRequestError if the models may not be used, before any work is done."""

    async def load(self) -> SpeakerSetup:
        """Fetch the models if need be. Raises InvalidRequestError if there is no voice model."""

    def at_priority(self, priority: int) -> "SpeakerModels":
        """Return the same models, for work of that priority."""

    async def embed(self, clips: Sequence[Samples]) -> Vectors:
        """Return a unit vector for the voice in each clip."""

    async def segment(self, windows: Sequence[Samples]) -> NDArray[np.float32]:
        """Return [windows, frames, 3]: the probability that each of a window's speakers is speaking."""


async def embed_voices(models: SpeakerModels, speech: AudioChunk, clips: Sequence[Span]) -> Vectors:
    """Return a unit vector for the voice in each part of `speech`, reading only a few at a time."""
    parts = []
    for first in range(0, len(clips), _CLIPS_PER_REQUEST):
        batch = clips[first : first + _CLIPS_PER_REQUEST]
        parts.append(await models.embed([levelled_samples(speech.part(*clip)) for clip in batch]))
    return np.concatenate(parts)


def similarities(a: Vectors, b: Vectors) -> Vectors:
    """Return the product of each vector in `a` with each in `b`."""
    # Not `@`, which would wake a pool of BLAS threads beside the engine's.
    return np.asarray(np.einsum("id,jd->ij", a, b))


def unit(vectors: Vectors) -> Vectors:
    norms = np.sqrt(np.square(vectors).sum(-1, keepdims=True))
    return np.asarray(vectors / np.maximum(norms, 1e-9), np.float32)
