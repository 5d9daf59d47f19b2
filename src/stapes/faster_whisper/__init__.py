"""faster-whisper's API over Stapes. docs/from-faster-whisper.md says what each argument does here."""

from stapes.faster_whisper.audio import decode_audio
from stapes.faster_whisper.results import Segment, TranscriptionInfo, Word
from stapes.faster_whisper.transcribe import BatchedInferencePipeline, WhisperModel
from stapes.faster_whisper.utils import available_models, download_model, format_timestamp

__version__ = "1.2.1"  # of the API that this follows, since programs choose their arguments by it

__all__ = [
    "BatchedInferencePipeline",
    "Segment",
    "TranscriptionInfo",
    "WhisperModel",
    "Word",
    "__version__",
    "available_models",
    "decode_audio",
    "download_model",
    "format_timestamp",
]
