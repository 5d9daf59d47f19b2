"""What `transcribe` gives, under faster-whisper's names."""

from dataclasses import asdict, dataclass
from typing import Any

from stapes.faster_whisper.vad import VadOptions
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
class TranscriptionOptions:
    """The arguments of a call, as they were given."""

    beam_size: int
    best_of: int
    patience: float
    length_penalty: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    log_prob_threshold: float | None
    no_speech_threshold: float | None
    compression_ratio_threshold: float | None
    condition_on_previous_text: bool
    prompt_reset_on_temperature: float
    temperatures: list[float]
    initial_prompt: str | None
    prefix: str | None
    suppress_blank: bool
    suppress_tokens: list[int] | None
    without_timestamps: bool
    max_initial_timestamp: float
    word_timestamps: bool
    prepend_punctuations: str
    append_punctuations: str
    multilingual: bool
    max_new_tokens: int | None
    clip_timestamps: Any
    hallucination_silence_threshold: float | None
    hotwords: str | None


@dataclass
class TranscriptionInfo:
    language: str
    language_probability: float
    duration: float
    duration_after_vad: float
    all_language_probs: list[tuple[str, float]] | None
    transcription_options: TranscriptionOptions
    vad_options: VadOptions | None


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
