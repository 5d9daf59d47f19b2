"""faster-whisper's API over Stapes. docs/from-faster-whisper.md says what each argument does here."""

from stapes.faster_whisper.model import BatchedInferencePipeline, WhisperModel, available_models
from stapes.faster_whisper.results import Segment, TranscriptionInfo, Word

__all__ = [
    "BatchedInferencePipeline",
    "Segment",
    "TranscriptionInfo",
    "WhisperModel",
    "Word",
    "available_models",
]
