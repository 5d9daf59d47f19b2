"""The engine's voice model, as the `SpeakerEmbedder` that diarization asks for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import Samples
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.interfaces import Family
from stapes.models.prompt import Audio
from stapes.models.speaker.weights import weights_path


class EngineSpeakerEmbedder:
    def __init__(self, engine: AsyncEngine, family: Family) -> None:
        self._engine = engine
        self._load_format = family.files.load_format

    def check(self) -> None:
        weights_path(self._load_format)

    async def embed(self, clips: Sequence[Samples]) -> NDArray[np.float32]:
        return await self._engine.embed_speakers([Audio(clip.tobytes()) for clip in clips])
