"""The options of one transcription: the fields that a caller gives, and the plain value made of them."""

import re
import secrets
from dataclasses import dataclass, field
from itertools import starmap
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from stapes.audio.chunking import SpeechFilter
from stapes.audio.containers.selection import TrackChoice
from stapes.config.sampling import SamplingFields
from stapes.config.validation import Range, Schema
from stapes.engine.sampling import Sampling
from stapes.errors import InvalidRequestError, shown, suggestion
from stapes.models.interfaces import Task
from stapes.speech.terms.lists import (
    MAX_SPEAKERS,
    Hotword,
    Hotwords,
    Names,
    Replacements,
    correctly_decoded,
    split_terms,
    to_hotword,
    to_replacement,
    without_byte_order_marks,
)
from stapes.utils.languages import Script, chinese_script, language_code, language_name, language_tag

MAX_BEAMS = 16  # Each beam is a sequence of its own in the engine, so this bounds one window's cost.
SPEAKER_COUNT_FIELDS = ("num_speakers", "min_speakers", "max_speakers")
_MAX_TRACKS = 1000  # FFmpeg opens no file with more streams.
_HOUR_MS = 3_600_000


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
    """Checked options, as the speech code reads them. `make_options` builds them."""

    task: Task = "transcribe"
    languages: tuple[str, ...] = ()  # one is the language spoken; several are candidates; none stands for all
    script: Script | None = None  # for Chinese text; None leaves it to the model
    prompt: str = ""
    hotwords: tuple[Hotword, ...] = ()
    replacements: tuple[tuple[str, str], ...] = ()
    condition_on_previous_text: bool = False
    itn: bool = True
    audio_track: int | None = None  # counted from 1
    channels: Literal["mix", "separate"] = "mix"
    spk: bool = False  # whether to tell the speakers apart
    speaker_counts: range = range(1, MAX_SPEAKERS + 1)
    speaker_names: tuple[str, ...] = ()  # in order of appearance, or of the channels
    speech_filter: SpeechFilter | None = field(default_factory=SpeechFilter)
    max_completion_tokens: int | None = None  # per window
    sampling: Sampling = field(default_factory=Sampling)
    beam_size: int = 1
    length_penalty: float = 1.0
    fallback: bool = True
    priority: int = 0  # as the caller asked; the lower goes first

    @property
    def track(self) -> TrackChoice:
        return TrackChoice(self.audio_track, self.languages)


def _split_languages(value: object) -> tuple[str, ...]:
    """Read language tags. Unlike a hotword, a language holds no comma, so a list's items are split too."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(tag for item in items for term in split_terms(item) for tag in _tags_in(term))


def _tags_in(text: str) -> list[str]:
    """The languages that a text names: two in "en de", but one in "pt BR" or "Norwegian Nynorsk"."""
    whole = language_code(text)
    words = re.split(r"[\s,;/|+\uff0c\u3001]+", re.sub(r"(?<=[a-z]) [A-Z]{2}\b", "", text))
    codes = [language_code(word) for word in words if word]
    if len(codes) > 1 and whole == codes[0] and all(map(language_name, codes)):
        return list(dict.fromkeys(language_tag(word) for word in words if word))
    return [language_tag(text)]


Languages = Annotated[
    tuple[str, ...], PlainValidator(_split_languages, json_schema_input_type=str | list[str])
]
Language = Annotated[str, PlainValidator(correctly_decoded, json_schema_input_type=str)]
PromptText = Annotated[str, PlainValidator(without_byte_order_marks, json_schema_input_type=str)]
Milliseconds = Annotated[int, Range(0, _HOUR_MS)]
_Speakers = Annotated[int, Range(1, MAX_SPEAKERS)] | None


class _SpeechFields(Schema):
    task: Task = Field("transcribe", description="translate gives English")
    language: Language = Field(
        "", description="the language spoken, such as en, pt-BR or German (default: detect it)"
    )
    languages: Languages = Field((), description="detect the language among these")
    prompt: PromptText = Field("", description="text that precedes the audio, to guide spelling and style")
    hotwords: Hotwords = Field((), description="names and terms to expect; Stapes:2 gives one more weight")
    replacements: Replacements = Field((), description="corrections of whole words, as in wrong=>right")
    condition_on_previous_text: bool = Field(
        False, description="give each window the text before it, which is slower"
    )
    itn: bool = Field(True, description="write numbers as figures; Fun-ASR can turn it off")
    audio_track: Annotated[int, Range(1, _MAX_TRACKS)] | None = Field(
        None, description="counted from 1 (default: by language, else the main one)"
    )
    channels: Literal["mix", "separate"] = Field(
        "mix", description="separate transcribes each side of a call"
    )
    spk: bool = Field(False, description="say who speaks")
    num_speakers: _Speakers = Field(None, description="how many speak, if known; it turns on speaker labels")
    min_speakers: _Speakers = Field(None, description="the fewest who may speak; it turns on speaker labels")
    max_speakers: _Speakers = Field(None, description="the most who may speak; it turns on speaker labels")
    speaker_names: Names = Field((), description="in the order in which they first speak, or of the channels")
    vad_filter: bool = Field(True, description="skip what is not speech")
    vad_threshold: Annotated[float, Range(0, 1)] = Field(
        SpeechFilter().threshold, description="the probability that counts as speech; lower keeps more"
    )
    vad_padding_ms: Milliseconds = Field(SpeechFilter().padding_ms, description="audio kept around speech")
    vad_silence_ms: Milliseconds = Field(SpeechFilter().silence_ms, description="the shortest pause to skip")
    max_completion_tokens: Annotated[int, Range(1)] | None = Field(
        None, description="the most tokens for each window"
    )
    beam_size: Annotated[int, Range(1, MAX_BEAMS)] = Field(1, description="search with this many beams")
    length_penalty: Annotated[float, Range(-10, 10)] = Field(
        1.0, description="beams are ranked by their log probability over their length to this power"
    )
    fallback: bool = Field(True, description="decode doubtful or missing text again")


class TranscriptionFields(SamplingFields, _SpeechFields):
    """The decoding options of a transcription, under the names that HTTP, Python and the flags share."""

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        names = cls.model_fields
        remedy = suggestion(name, names) or f"; the options are {', '.join(names)}"
        raise InvalidRequestError(f"unknown option {shown(name)}{remedy}", name)

    def to_options(self) -> TranscriptionOptions:
        """Check the rules between fields, and resolve the languages and the seed."""
        self._check_combinations()
        tags = self._language_tags()
        return TranscriptionOptions(
            task=self.task,
            languages=tuple(dict.fromkeys(map(language_code, tags))),
            script=next(filter(None, map(chinese_script, tags)), None),
            prompt=self.prompt,
            hotwords=tuple(starmap(Hotword, dict(map(to_hotword, self.hotwords)).items())),
            replacements=tuple(map(to_replacement, self.replacements)),
            condition_on_previous_text=self.condition_on_previous_text,
            itn=self.itn,
            audio_track=self.audio_track,
            channels=self.channels,
            spk=self._labels_speakers,
            speaker_counts=self._speaker_counts(),
            speaker_names=self.speaker_names,
            speech_filter=self._speech_filter(),
            max_completion_tokens=self.max_completion_tokens,
            sampling=self._sampling(),
            beam_size=self.beam_size,
            length_penalty=self.length_penalty,
            fallback=self.fallback,
        )

    @property
    def _speaker_fields(self) -> list[str]:
        """The fields that were given, and need the speakers to be told apart."""
        names = [*SPEAKER_COUNT_FIELDS, *(["speaker_names"] if self.channels == "mix" else [])]
        return [name for name in names if getattr(self, name)]

    @property
    def _labels_speakers(self) -> bool:
        return self.spk or bool(self._speaker_fields)

    def _speaker_counts(self) -> range:
        counts = range(self.min_speakers or 1, (self.max_speakers or MAX_SPEAKERS) + 1)
        if not counts:
            raise InvalidRequestError("min_speakers must not be over max_speakers", "min_speakers")
        if self.num_speakers is None:
            return counts
        if self.num_speakers not in counts:
            raise InvalidRequestError(
                "num_speakers must be from min_speakers to max_speakers", "num_speakers"
            )
        return range(self.num_speakers, self.num_speakers + 1)

    def _check_combinations(self) -> None:
        if self.beam_size > 1 and self.temperature > 0:
            raise InvalidRequestError("beam search needs temperature 0", "temperature")
        if self.beam_size == 1 and self.length_penalty != 1:
            raise InvalidRequestError("length_penalty needs two beams or more", "length_penalty")
        if (names := self._speaker_fields) and "spk" in self.model_fields_set and not self.spk:
            raise InvalidRequestError(f"{names[0]} has no effect without spk", names[0])
        if self._labels_speakers and self.channels == "separate":
            raise InvalidRequestError("separate channels are the speakers; leave out one or the other", "spk")

    def _language_tags(self) -> tuple[str, ...]:
        if self.language.strip().lower() in ("", "auto"):
            return self.languages
        if self.languages:
            raise InvalidRequestError("give language or languages, not both", "languages")
        if len(tags := _tags_in(self.language)) > 1:
            raise InvalidRequestError("language takes one language; give candidates as languages", "language")
        return tuple(tags)

    def _speech_filter(self) -> SpeechFilter | None:
        if self.vad_filter:
            return SpeechFilter(
                threshold=self.vad_threshold, padding_ms=self.vad_padding_ms, silence_ms=self.vad_silence_ms
            )
        for name in ("vad_threshold", "vad_padding_ms", "vad_silence_ms"):
            if name in self.model_fields_set:
                raise InvalidRequestError(f"{name} has no effect without vad_filter", name)
        return None

    def _sampling(self) -> Sampling:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        if self.seed is None:
            # At temperature 0 only the fallback draws, and the same request should give the same text.
            values["seed"] = secrets.randbits(63) if self.temperature > 0 else 0
        return Sampling(**values)


OPTION_NAMES = tuple(TranscriptionFields.model_fields)


def make_options(**fields: Any) -> TranscriptionOptions:
    """Check flat fields, named as in the HTTP API, and build the options. None stands for the default."""
    return TranscriptionFields.parse(fields).to_options()
