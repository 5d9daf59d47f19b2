"""FunASR's API: the form and the reply of /asr, and the commands and results of its WebSocket."""

import re
from typing import Annotated, Any, NotRequired

import msgspec
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from typing_extensions import TypedDict

from stapes.errors import InvalidRequestError
from stapes.server.protocol.base import doc
from stapes.server.protocol.transcription_replies import Seconds, TranscriptionSegment, TranscriptKeys
from stapes.server.protocol.transcriptions import AudioRequest, TranscriptionParams
from stapes.speech.formats import summary
from stapes.speech.transcript import Transcript

# Commands are parsed on the event loop, so they are kept short.
_MAX_COMMAND_CHARS = 1 << 16
# Every result is searched for every replacement, and each one can lengthen the text.
_MAX_REPLACEMENTS, _MAX_REPLACEMENT_CHARS = 256, 100


class AsrRequest(AudioRequest):
    """The form of /asr. It is a transcription's, without `response_format` and `stream`."""

    timestamp: bool = Field(True, description="give the times of words")

    @classmethod
    def check_known(cls, name: str) -> None:
        if name in ("response_format", "stream"):
            raise InvalidRequestError(f"/asr has no field {name!r}; use /v1/audio/transcriptions", name)
        super().check_known(name)

    def to_params(self) -> TranscriptionParams:
        extras = ("segment", "word") if self.timestamp else ("segment",)
        return self._to_params("json", stream=False, extras=extras)


class AsrResponse(TranscriptKeys):
    segments: list[TranscriptionSegment]
    duration: Seconds
    processing_time: Seconds
    rtf: Annotated[float, doc("the real-time factor: processing_time over duration")]


def asr_response(transcript: Transcript, params: TranscriptionParams, processing_time: float) -> Response:
    """Renders the reply of /asr, which `AsrResponse` describes."""
    speed = {"processing_time": processing_time, "rtf": processing_time / transcript.duration}
    return JSONResponse(
        {
            **summary(transcript, params.reply.extras, **params.reply.subtitles),
            "duration": transcript.duration,
            **speed,
        }
    )


class Sentence(TypedDict):
    text: str
    start: int  # in milliseconds since START, like every time in a result
    end: int
    spk: NotRequired[int]


class LiveResult(TypedDict):
    """The answer to a frame of audio, with all the text since START or the last COMMIT."""

    sentences: list[msgspec.Raw]  # each an encoded `Sentence`
    partial: str
    partial_start_ms: int
    is_final: bool
    duration_ms: int
    warnings: list[str]


def parse_command(frame: str) -> tuple[str, str]:
    """Splits a text frame such as `LANGUAGE:de` into the command's name and its argument."""
    command = frame.strip()
    if len(command) > _MAX_COMMAND_CHARS:
        raise InvalidRequestError(f"a command may have {_MAX_COMMAND_CHARS} characters")
    name, _, argument = command.partition(":")
    return name, argument.strip()


def parse_replacements(argument: str) -> dict[str, str]:
    """Reads the pairs of POSTPROCESS_HOTWORDS. The longest comes first, to win over its own start."""
    text = argument.removeprefix("\N{BYTE ORDER MARK}")  # from a file that Notepad saved
    entries = [entry for entry in re.split("[,\r\n]", text) if entry.strip()]
    pairs = [[side.strip() for side in entry.split("=>")] for entry in entries]
    are_valid = all(len(pair) == 2 and pair[0] and len(pair[1]) <= _MAX_REPLACEMENT_CHARS for pair in pairs)
    if len(pairs) > _MAX_REPLACEMENTS or not are_valid:
        raise InvalidRequestError(
            f"POSTPROCESS_HOTWORDS takes up to {_MAX_REPLACEMENTS} pairs like wrong=>right, "
            f"with commas between, and up to {_MAX_REPLACEMENT_CHARS} characters on the right"
        )
    return {pair[0]: pair[1] for pair in sorted(pairs, key=lambda pair: -len(pair[0]))}


def parse_options(argument: str) -> dict[str, Any]:
    """Reads the object of OPTIONS. `LiveFields` validates it once it is merged with the earlier options."""
    try:
        return msgspec.json.decode(argument, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise InvalidRequestError("OPTIONS takes a JSON object") from None
