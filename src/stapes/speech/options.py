"""What a caller may ask of one transcription."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from stapes.audio.chunking import SpeechFilter
from stapes.audio.containers.selection import TrackChoice
from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import Task
from stapes.speech.diarization import MOST_SPEAKERS
from stapes.utils import checks
from stapes.utils.languages import language_code, language_name

MOST_BEAMS = 16
_MOST_TRACKS = 1000  # FFmpeg opens no file with more streams.
_HOUR_MS = 3_600_000

# Terms end at a line end, a tab, a semicolon or a comma, but 1,000 is one term. A spreadsheet puts a cell
# that holds any of these in quotes.
_SEPARATOR = r"(?:[\r\n\t;\u2028\uff0c\uff1b\u3001]|(?<!\d),|,(?!\d))"
_CELL = re.compile(rf' *+"(?P<quoted>(?:[^"]|"")*+)" *+(?={_SEPARATOR}|$)|(?P<plain>(?:(?!{_SEPARATOR}).)++)')
# What UTF-16 or a code page leaves when read as UTF-8, and a byte-order mark when read as a code page.
_WRONGLY_DECODED = re.compile("[\0\ufffd\ud800-\udfff]|^(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)")


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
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
    """Terms without repeats, from a list of them or from one text with separators between them.

    A text may be a file as Notepad or a spreadsheet saved it. An item of a list keeps its commas.
    """
    terms: list[str] = []
    if isinstance(value, list | tuple):
        for item in value:
            terms += _clean_text(name, item).splitlines()
    else:
        for cell in _CELL.finditer(_clean_text(name, value)):
            terms.append(cell["plain"] or cell["quoted"].replace('""', '"'))
    return tuple(dict.fromkeys(filter(None, (" ".join(term.split()) for term in terms))))


def _clean_text(name: str, value: Any) -> str:
    """The text without byte-order marks. It is refused if it was decoded wrongly on its way here."""
    if isinstance(value, str) and _WRONGLY_DECODED.search(value):
        message = f"{name} is not valid Unicode text; if it comes from a file, save that as UTF-8"
        raise InvalidRequestError(message, param=name)
    return _without_marks(name, value)


def _without_marks(name: str, value: Any) -> str:
    return checks.text(name, value).replace("\ufeff", "")


def _read_languages(name: str, value: Any) -> tuple[str, ...]:
    """Unlike a hotword, a language holds no comma, so the items of a list are split too."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(code for item in items for term in read_terms(name, item) for code in _codes_in(term))


def _codes_in(text: str) -> list[str]:
    """The languages that a text names: two in "en de", but one in "pt BR" or "Norwegian Nynorsk"."""
    whole = language_code(text)
    words = re.split(r"[\s,;/|+\uff0c\u3001]+", re.sub(r"(?<=[a-z]) [A-Z]{2}\b", "", text))
    codes = [language_code(word) for word in words if word]
    if len(codes) > 1 and whole == codes[0] and all(map(language_name, codes)):
        return list(dict.fromkeys(codes))
    return [whole]


_READERS: dict[str, checks.Reader] = {
    "task": checks.one_of("transcribe", "translate"),
    "language": _clean_text,
    "languages": _read_languages,
    "prompt": _without_marks,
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
OPTION_NAMES = (*_READERS, *Sampling.__dataclass_fields__)


def make_options(**fields: Any) -> TranscriptionOptions:
    """Options from flat fields, named as in the HTTP API. None stands for the default."""
    for name in fields:
        if name not in OPTION_NAMES:
            raise InvalidRequestError(
                f"unknown option {name!r}; the options are {', '.join(OPTION_NAMES)}", name
            )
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
    return TranscriptionOptions(sampling=sampling, languages=languages, speech_filter=speech_filter, **own)


def _languages(spoken: str, candidates: tuple[str, ...]) -> tuple[str, ...]:
    if spoken.strip().lower() in ("", "auto"):
        return tuple(dict.fromkeys(candidates))
    if candidates:
        raise InvalidRequestError("give language or languages, not both", param="languages")
    if len(codes := _codes_in(spoken)) > 1:
        raise InvalidRequestError("language takes one language; give candidates as languages", "language")
    return tuple(codes)


def _speech_filter(fields: dict[str, Any]) -> SpeechFilter | None:
    if fields.pop("vad_filter", True):
        return SpeechFilter(**{name.removeprefix("vad_"): value for name, value in fields.items()})
    for name in fields:
        raise InvalidRequestError(f"{name} has no effect without vad_filter", param=name)
    return None
