"""What a caller may ask of one transcription."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from stapes import checks
from stapes.audio.excerpt import SpeechFilter
from stapes.audio.selection import TrackChoice
from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError
from stapes.languages import language_code
from stapes.models.family import Task
from stapes.speech.clustering import MOST_SPEAKERS

MOST_BEAMS = 16
_MOST_TRACKS = 1000  # FFmpeg opens no file with more streams.
_HOUR_MS = 3_600_000


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    task: Task = "transcribe"
    languages: tuple[str, ...] = ()  # one is the language spoken; several are candidates; none stands for all
    prompt: str = ""
    hotwords: tuple[str, ...] = ()
    condition_on_previous_text: bool = False
    itn: bool = True
    audio_track: int | None = None  # counted from 1
    channels: Literal["mix", "separate"] = "mix"
    spk: bool = False  # whether to tell the speakers apart
    num_speakers: int | None = None
    speech_filter: SpeechFilter | None = field(default_factory=SpeechFilter)
    max_completion_tokens: int | None = None  # per window
    sampling: Sampling = field(default_factory=Sampling)
    beam_size: int = 1
    length_penalty: float = 1.0
    fallback: bool = True

    @property
    def track(self) -> TrackChoice:
        return TrackChoice(self.audio_track, self.languages)


def read_terms(name: str, value: Any) -> tuple[str, ...]:
    """A list, or one text with commas or line ends between its terms. 1,000 is one term."""
    separators = r"[\n\uff0c\u3001]|(?<!\d),|,(?!\d)"
    terms = value if isinstance(value, list | tuple) else re.split(separators, checks.text(name, value))
    return tuple(dict.fromkeys(filter(None, (" ".join(checks.text(name, term).split()) for term in terms))))


_READERS: dict[str, checks.Reader] = {
    "task": checks.one_of("transcribe", "translate"),
    "language": checks.text,
    "languages": read_terms,
    "prompt": checks.text,
    "hotwords": read_terms,
    "condition_on_previous_text": checks.boolean,
    "itn": checks.boolean,
    "audio_track": checks.number(int, 1, _MOST_TRACKS),
    "channels": checks.one_of("mix", "separate"),
    "spk": checks.boolean,
    "num_speakers": checks.number(int, 1, MOST_SPEAKERS),
    "vad_filter": checks.boolean,
    "vad_threshold": checks.number(float, 0, 1),
    "vad_padding_ms": checks.number(int, 0, _HOUR_MS),
    "vad_silence_ms": checks.number(int, 0, _HOUR_MS),
    "max_completion_tokens": checks.number(int, 1),
    "beam_size": checks.number(int, 1, MOST_BEAMS),
    "length_penalty": checks.number(float, -10, 10),
    "fallback": checks.boolean,
}


def make_options(**fields: Any) -> SpeechOptions:
    """Options from flat fields, named as in the HTTP API. None stands for the default."""
    known = [*_READERS, *Sampling.__dataclass_fields__]
    for name in fields:
        if name not in known:
            raise InvalidRequestError(f"unknown option {name!r}; the options are {', '.join(known)}", name)
    given = {name: value for name, value in fields.items() if value is not None}
    own = {name: _READERS[name](name, given.pop(name)) for name in _READERS if name in given}

    sampling = Sampling(**given)
    # At temperature 0 only the fallback draws, and the same request should give the same text.
    if sampling.temperature > 0 and "seed" not in given:
        sampling.seed = secrets.randbits(63)
    if own.get("beam_size", 1) > 1 and sampling.temperature > 0:
        raise InvalidRequestError("beam search needs temperature 0", param="temperature")
    if own.get("beam_size", 1) == 1 and own.get("length_penalty", 1) != 1:
        raise InvalidRequestError("length_penalty needs two beams or more", param="length_penalty")
    if "num_speakers" in own and not own.setdefault("spk", True):
        raise InvalidRequestError("num_speakers has no effect without spk", param="num_speakers")
    if own.get("spk") and own.get("channels") == "separate":
        raise InvalidRequestError(
            "separate channels are the speakers; leave out one or the other", param="spk"
        )
    languages = _languages(own.pop("language", ""), own.pop("languages", ()))
    speech_filter = _speech_filter({name: own.pop(name) for name in list(own) if name.startswith("vad_")})
    return SpeechOptions(sampling=sampling, languages=languages, speech_filter=speech_filter, **own)


def _languages(spoken: str, candidates: tuple[str, ...]) -> tuple[str, ...]:
    if spoken.strip().lower() in ("", "auto"):
        return tuple(dict.fromkeys(map(language_code, candidates)))
    if candidates:
        raise InvalidRequestError("give language or languages, not both", param="languages")
    return (language_code(spoken),)


def _speech_filter(fields: dict[str, Any]) -> SpeechFilter | None:
    if fields.pop("vad_filter", True):
        return SpeechFilter(**{name.removeprefix("vad_"): value for name, value in fields.items()})
    for name in fields:
        raise InvalidRequestError(f"{name} has no effect without vad_filter", param=name)
    return None
