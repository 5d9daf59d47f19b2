"""What a transcription gives. Times are seconds from the start of the recording."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Literal, NamedTuple, Self

from stapes.audio.recording import SAMPLE_RATE
from stapes.models.interfaces import Task


def to_seconds(samples: int) -> float:
    """Convert to seconds, rounded down to a millisecond so that no time can pass the recording's end."""
    return samples * 1000 // SAMPLE_RATE / 1000


class TokenLogprob(NamedTuple):
    bytes: bytes  # of UTF-8, not always a whole character
    logprob: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Word:
    word: str  # with its punctuation, and the space before it
    start: float
    end: float
    probability: float
    token_count: int = field(repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class Segment:
    """A sentence, or a stretch between pauses. Its text is its words, joined."""

    text: str
    start: float
    end: float
    channel: int | None  # counted from 0; None when the channels were mixed
    speaker: int | None = None  # counted from 0, in order of appearance; None unless asked for
    speaker_name: str | None = None  # of the speaker or the channel, if one was given
    language: str | None = field(repr=False)
    words: list[Word] = field(repr=False)
    tokens: list[int] = field(repr=False)
    logprobs: list[TokenLogprob] = field(repr=False)
    # The rest describe the window that it came from.
    seek: int = field(repr=False)  # the window's start, in hundredths of a second
    temperature: float = field(repr=False)
    avg_logprob: float = field(repr=False)
    compression_ratio: float = field(repr=False)
    no_speech_prob: float = field(repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class Skipped:
    """A stretch that was judged to hold no speech."""

    start: float
    end: float
    channel: int | None

    @classmethod
    def of_samples(cls, start: int, stop: int, channel: int | None = None) -> Self:
        return cls(start=to_seconds(start), end=to_seconds(stop), channel=channel)


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """The text of one recording, with its times and with whatever could not be done in full."""

    text: str
    language: str | None  # the code of the main language, as given or detected; None if it is not known
    duration: float
    task: Task = field(repr=False)
    segments: list[Segment] = field(repr=False)
    timed: bool = field(repr=False)  # False if the model gives no times, so that they are estimates
    skipped: list[Skipped] = field(repr=False)
    tokens: list[int] = field(repr=False)  # all that were kept, stop tokens included
    prompt_tokens: int = field(repr=False)  # how many the model was given
    warnings: list[str]  # whatever deserves a look, such as doubtful text
    finish_reason: Literal["stop", "length"] = field(repr=False)  # "length" if any text was cut off

    @property
    def languages(self) -> list[str]:
        """The codes of all languages that are spoken, the main one first."""
        return [code for code in dict.fromkeys([self.language, *languages_of(self.segments)]) if code]

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]


@dataclass(frozen=True)
class Delta:
    """Text that is final. A transcript's text is its deltas, joined."""

    text: str
    logprobs: tuple[TokenLogprob, ...]
    # Running counts.
    prompt_tokens: int
    output_tokens: int


def languages_of(segments: Iterable[Segment]) -> list[str]:
    """List the segments' languages by how long each is spoken, the longest first."""
    milliseconds: Counter[str] = Counter()
    for segment in segments:
        if segment.language:
            milliseconds[segment.language] += round(1000 * (segment.end - segment.start))
    return [code for code, _ in milliseconds.most_common()]


def written_language(task: Task, spoken: str | None) -> str | None:
    """The language of the text, which a translation has in English."""
    return "en" if task == "translate" else spoken


def speaker_letter(segment: Segment) -> str:
    """Name the speaker as OpenAI does. Separate channels count as speakers, and after Z comes AA, then BB."""
    rounds, letter = divmod(segment.speaker or segment.channel or 0, len(ascii_uppercase))
    return ascii_uppercase[letter] * (rounds + 1)


def speaker_label(segment: Segment) -> str | None:
    """Name the channel or the speaker for people to read, if the segment has either."""
    if segment.speaker_name:
        return segment.speaker_name
    if segment.channel is not None:
        return f"Channel {segment.channel}"
    return None if segment.speaker is None else f"Speaker {speaker_letter(segment)}"


def with_speaker_names(transcript: Transcript, names: Sequence[str]) -> Transcript:
    """Name the speakers or the channels in order, and warn of names that are left over."""
    if not (names and transcript.segments):
        return transcript
    by_number, segments, numbers = dict(enumerate(names)), [], set()
    for segment in transcript.segments:
        numbers.add(number := segment.speaker or segment.channel or 0)
        segments.append(replace(segment, speaker_name=by_number.get(number, segment.speaker_name)))
    unused = [
        f"no speaker was found for the name {name!r}" for i, name in by_number.items() if i not in numbers
    ]
    return replace(transcript, segments=segments, warnings=transcript.warnings + unused)
