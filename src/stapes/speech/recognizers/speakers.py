"""The engine's speaker models, as the `SpeakerModels` that diarization asks for."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy

import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import Samples
from stapes.config.engine import EngineSettings
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import SpeakerRequest
from stapes.errors import InvalidRequestError, StartupError
from stapes.models.prompt import Audio
from stapes.models.speaker.config import SpeakerSetup
from stapes.models.speaker.sources import SpeakerFiles, find_speaker_files, is_default
from stapes.utils.priority import SHORT

log = logging.getLogger(__name__)


class EngineSpeakerModels:
    """The default models are fetched on first use. Raises StartupError if a named one is missing."""

    def __init__(self, engine: AsyncEngine, settings: EngineSettings) -> None:
        self._engine, self._settings = engine, settings
        self._original, self._priority = self, SHORT  # The original fetches for all its views.
        self._files: Future[SpeakerFiles] | None = None
        if not is_default(settings):
            self._files = Future()
            try:
                self._files.set_result(find_speaker_files(settings))
            except StartupError as error:
                raise StartupError(f"--spk-model: {error}") from None

    def check(self) -> None:
        if self._settings.load_format == "safetensors":
            message = "the voice model for speakers is a pickle, which --load-format safetensors forbids"
            raise InvalidRequestError(message, param="spk")

    def fetch(self) -> Future[SpeakerFiles]:
        """Begin to fetch the models, unless that is done or under way. A failure is tried again."""
        if self._files is None or (self._files.done() and self._files.exception()):
            self._files = Future()
            self._files.set_running_or_notify_cancel()  # Requests share it, so none may cancel it.
            # As a daemon, so that a slow hub holds up no shutdown.
            threading.Thread(target=self._fetch, args=[self._files], name="stapes-fetch", daemon=True).start()
        return self._files

    def _fetch(self, files: Future[SpeakerFiles]) -> None:
        try:
            files.set_result(find_speaker_files(self._settings))
        except Exception as error:
            log.warning("Speakers cannot be told apart: %s", error)
            files.set_exception(error)

    def at_priority(self, priority: int) -> "EngineSpeakerModels":
        view = copy(self)
        view._priority = priority
        return view

    async def _found(self) -> SpeakerFiles:
        try:
            return await asyncio.wrap_future(self._original.fetch())
        except StartupError as error:
            raise InvalidRequestError(f"telling speakers apart needs a voice model: {error}", "spk") from None

    async def load(self) -> SpeakerSetup:
        files = await self._found()
        return SpeakerSetup(files.voice_model, can_segment=files.segmentation is not None)

    async def embed(self, clips: Sequence[Samples]) -> NDArray[np.float32]:
        files = await self._found()
        request = SpeakerRequest(
            _as_audio(clips), files.voice_model, str(files.voices), priority=self._priority
        )
        return await self._engine.run_speaker_model(request)

    async def segment(self, windows: Sequence[Samples]) -> NDArray[np.float32]:
        path = str((await self._found()).segmentation)
        request = SpeakerRequest(_as_audio(windows), "segmentation", path, priority=self._priority)
        return (await self._engine.run_speaker_model(request)).reshape(len(windows), -1, 3)


def _as_audio(clips: Sequence[Samples]) -> tuple[Audio, ...]:
    return tuple(Audio(clip.tobytes()) for clip in clips)
