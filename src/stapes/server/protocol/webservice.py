"""whisper-asr-webservice's API, which Bazarr speaks: /asr with `audio_file`, and /detect-language."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from stapes.models.interfaces import Task
from stapes.server.protocol.base import MODEL_DESCRIPTION, doc
from stapes.server.protocol.form import BINARY, FormItem, FormRequest
from stapes.server.protocol.transcription_replies import transcription_response
from stapes.server.protocol.transcriptions import AudioRequest, Reply, ResponseFormat, TranscriptionParams
from stapes.speech.recognizers.base import Language
from stapes.speech.transcript import Transcript, speaker_label
from stapes.utils.languages import language_name

FILE_FIELD = "audio_file"
_FORMATS: dict[str, ResponseFormat] = {
    "txt": "text",
    "json": "verbose_json",
    "srt": "srt",
    "vtt": "vtt",
    "tsv": "tsv",
}


class _WebserviceForm(FormRequest):
    file_field: ClassVar[str] = FILE_FIELD

    file: Annotated[Any, BINARY] = Field(alias="audio_file", description="the recording")
    encode: bool = Field(True, description="false says that the file is 16 kHz mono PCM16 without a header")
    video_file: str | None = Field(None, description="accepted; Bazarr only labels a request with it")


class DetectLanguageRequest(_WebserviceForm):
    """The form of /detect-language. Every field but the file may stand in the query string."""

    model: str | None = Field(None, description=MODEL_DESCRIPTION)


class WebserviceRequest(_WebserviceForm, AudioRequest):
    """The form of /asr with `audio_file`. Every other field may stand in the query string."""

    reserved: ClassVar[tuple[str, ...]] = ()

    task: Task = Field("transcribe", description="translate gives English")
    output: Literal["txt", "vtt", "srt", "tsv", "json"] = Field("txt", description="the shape of the reply")
    initial_prompt: str = Field("", description="the same as prompt")
    diarize: bool = Field(False, description="the same as spk")
    word_timestamps: bool = Field(False, description="add the words to each segment of json")

    @classmethod
    def decode(cls, items: Iterable[FormItem]) -> dict[str, Any]:
        names = {"initial_prompt": "prompt", "diarize": "spk"}
        return super().decode((names.get(name, name), value) for name, value in items)

    def to_params(self) -> TranscriptionParams:
        extras = ["word"] if self.word_timestamps else []  # The other formats rest on words' times anyway.
        return replace(
            self._to_params(_FORMATS[self.output], stream=False, extras=extras), raw=not self.encode
        )


def webservice_response(transcript: Transcript, reply: Reply) -> Response:
    """Renders the reply. Its plain text has a line for each segment."""
    if reply.format == "text" and not any(map(speaker_label, transcript.segments)):
        transcript = replace(transcript, text="\n".join(each.text.strip() for each in transcript.segments))
    return transcription_response(transcript, reply)


class DetectedLanguage(TypedDict):
    detected_language: Annotated[str, doc("its English name in lower case, or unknown")]
    language_code: Annotated[str, doc("und if the recording has no speech")]
    confidence: float


def detected_language(language: Language) -> DetectedLanguage:
    if language.code is None:
        return {"detected_language": "unknown", "language_code": "und", "confidence": 0}
    name = (language_name(language.code) or language.code).lower()
    return {"detected_language": name, "language_code": language.code, "confidence": language.probability}
