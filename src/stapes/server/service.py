"""What the routes work with."""

from dataclasses import dataclass

from stapes.audio.pool import DecoderPool
from stapes.speech.pipeline import Transcriber


@dataclass(frozen=True)
class Service:
    model: str  # the hub name or folder
    names: tuple[str, ...]  # what requests may call it
    transcriber: Transcriber
    decoders: DecoderPool
