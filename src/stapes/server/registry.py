"""The models that a server runs, and the names by which a request may ask for one."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import shown
from stapes.generation.generator import TextGenerator
from stapes.models.names import full_name, hub_name
from stapes.server.errors import UnknownModelError
from stapes.speech.transcriber import Transcriber

# Clients written for OpenAI and for FunASR send these names whatever the server runs. OpenAI dates its
# snapshots.
_ALIASES = re.compile(
    r"whisper-1|fun-asr-nano"
    r"|(gpt-(4o-|4o-mini-)?transcribe(-diarize)?|gpt-realtime-whisper|gpt-live-transcribe)(-\d{4}-\d\d-\d\d)?"
)


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """One model, with its engine and the two pipelines that use it."""

    path: str  # the hub name or folder
    names: tuple[str, ...]  # as /v1/models lists them
    engine: AsyncEngine
    transcriber: Transcriber
    generator: TextGenerator
    language: str | None = None  # of the requests that name none
    can_profile: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def name(self) -> str:
        """The name that replies and metrics give."""
        return self.names[0]

    @property
    def audio_seconds(self) -> float:
        """All the audio that it has transcribed, or taken into prompts."""
        return self.transcriber.stats.audio_seconds + self.generator.prompts.audio_seconds


class ModelRegistry:
    """Finds the model for a request. The first one is the default."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = tuple(models)
        self._by_name = {name: model for model in models for name in model.names}
        self._by_full_name = {full_name(name): model for name, model in self._by_name.items()}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    @property
    def default(self) -> ServedModel:
        return self._models[0]

    def get(self, name: object) -> ServedModel:
        """Returns the model of that name, or raises `UnknownModelError`.

        A short name such as `tiny` and its name on the hub stand for each other. No name, or one of OpenAI's
        or FunASR's, stands for the default.
        """
        if name is None:
            return self.default
        if isinstance(name, str):
            if model := self._by_name.get(name) or self._by_full_name.get(hub_name(name)):
                return model
            if _ALIASES.fullmatch(name):
                return self.default
        raise UnknownModelError(
            f"the model {shown(name)} is not served here; this server runs {self.default.name!r}"
        )
