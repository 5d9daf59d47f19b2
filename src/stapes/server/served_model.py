"""One running model, with its engine and the two pipelines that use it."""

from dataclasses import dataclass

from stapes.audio.decoder_pool import DecoderPool
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.engine.client.async_engine import AsyncEngine
from stapes.generation.generator import TextGenerator
from stapes.models.interfaces import Family
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.transcription.transcriber import Transcriber


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str  # as replies and metrics give it
    engine: AsyncEngine
    transcriber: Transcriber
    generator: TextGenerator
    can_profile: bool = False

    @property
    def audio_seconds(self) -> float:
        """All the audio that it has transcribed, or taken into prompts."""
        return self.transcriber.stats.audio_seconds + self.generator.prompts.audio_seconds


def serve_model(
    name: str,
    engine: AsyncEngine,
    family: Family,
    settings: EngineSettings,
    limits: RequestLimits,
    decoders: DecoderPool,
) -> ServedModel:
    """Builds the pipelines around an engine, which may still be starting."""
    recognizer, speakers = make_recognizer(engine, family), EngineSpeakerModels(engine, settings)
    if recognizer and settings.load_format not in ("safetensors", "dummy"):
        speakers.fetch()  # Now, so that the operator learns at once if the stand-by is used.
    return ServedModel(
        name=name,
        engine=engine,
        transcriber=Transcriber(recognizer, speakers),
        generator=TextGenerator(engine, family, settings, limits, decoders.decode),
        can_profile=settings.profiler_config is not None,
    )
