"""What `transcribe` gives, under faster-whisper's names."""

from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any

from stapes.speech import transcript


@dataclass
class Word:
    start: float
    end: float
    word: str
    probability: float

    def _asdict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class Segment:
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] | None
    temperature: float | None

    def _asdict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class TranscriptionInfo:
    language: str
    language_probability: float
    duration: float
    duration_after_vad: float
    all_language_probs: list[tuple[str, float]] | None
    transcription_options: SimpleNamespace
    vad_options: SimpleNamespace | None


def converted(segment: transcript.Segment, number: int, offset: float, *, with_words: bool) -> Segment:
    """`offset` is the second of the recording at which the segment's clip begins."""

    def at(seconds: float) -> float:
        return round(seconds + offset, 3)

    words = [Word(at(word.start), at(word.end), word.word, word.probability) for word in segment.words]
    return Segment(
        id=number,
        seek=segment.seek + round(100 * offset),
        start=at(segment.start),
        end=at(segment.end),
        text=segment.text,
        tokens=segment.tokens,
        avg_logprob=segment.avg_logprob,
        compression_ratio=segment.compression_ratio,
        no_speech_prob=segment.no_speech_prob,
        words=words if with_words else None,
        temperature=segment.temperature,
    )
