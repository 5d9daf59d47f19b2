"""A transcript as a reply: JSON, text, subtitles or a stream of events.

`speech.formats` writes the bodies, since the command and the Python API give the same ones. The schemas here
describe them, and tests/server/test_openapi.py checks that they agree.
"""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Annotated, Literal, NotRequired, cast

from fastapi import Response
from typing_extensions import TypedDict

from stapes.models.interfaces import Task
from stapes.server.protocol.base import doc
from stapes.server.protocol.transcriptions import Reply, TranscriptionParams
from stapes.server.request_context import request_id
from stapes.speech.formats import diarized_segments, logprob_entries, render, summary, warnings_for
from stapes.speech.transcript import Delta, Transcript

WARNINGS_HEADER = "X-Stapes-Warnings"
TEXT_MEDIA_TYPES = {
    "text": "text/plain",
    "srt": "text/plain",
    "vtt": "text/vtt",
    "tsv": "text/tab-separated-values",
}
# Proxies refuse a reply whose headers pass a few kilobytes.
_MAX_WARNINGS_HEADER_BYTES = 2000

Seconds = Annotated[float, doc("in seconds")]
_Channel = Annotated[int, doc("counted from 0; with channels=separate")]
_Speaker = Annotated[str, doc("SPK0, SPK1 and so on; with spk")]
_SpeakerName = Annotated[str, doc("with speaker_names or known_speaker_names")]


class TranscriptionLanguage(TypedDict):
    code: str


class TranscriptionLogprob(TypedDict):
    token: Annotated[str, doc("part of a character is written as its escaped bytes")]
    bytes: list[int]
    logprob: float


class TranscriptionWord(TypedDict):
    word: str
    start: Seconds
    end: Seconds
    probability: float
    channel: NotRequired[_Channel]
    speaker: NotRequired[_Speaker]
    speaker_name: NotRequired[_SpeakerName]


class TranscriptionSegment(TypedDict):
    """A sentence, or a stretch between pauses."""

    id: int
    start: Seconds
    end: Seconds
    text: str
    language: Annotated[str | None, doc("the code of the language that is spoken in it")]
    tokens: list[int]
    seek: Annotated[int, doc("the start of its window, in hundredths of a second")]
    temperature: Annotated[float, doc("at which its window was decoded")]
    avg_logprob: Annotated[float, doc("of its window")]
    compression_ratio: Annotated[float, doc("of its window")]
    no_speech_prob: Annotated[float, doc("of its window")]
    channel: NotRequired[_Channel]
    speaker: NotRequired[_Speaker]
    speaker_name: NotRequired[_SpeakerName]
    words: NotRequired[list[TranscriptionWord]]


class DiarizedSegment(TypedDict):
    type: Literal["transcript.text.segment"]
    id: str
    start: Seconds
    end: Seconds
    text: str
    speaker: Annotated[str, doc("A, B and so on, or the speaker's name")]


class SkippedAudio(TypedDict):
    """A stretch in which no speech was detected."""

    start: Seconds
    end: Seconds
    channel: NotRequired[_Channel]


class DurationUsage(TypedDict):
    type: Literal["duration"]
    seconds: Annotated[float, doc("the length of the audio")]


class TokenUsage(TypedDict):
    """Counts of tokens, under both OpenAI's names and vLLM's."""

    type: Literal["tokens"]
    input_tokens: int
    prompt_tokens: int
    output_tokens: int
    completion_tokens: int
    total_tokens: int


class TranscriptKeys(TypedDict):
    """What every JSON form of a transcript may hold, besides its segments."""

    text: str
    languages: Annotated[
        list[TranscriptionLanguage], doc("given or detected, the main one first; empty if not known")
    ]
    warnings: Annotated[list[str], doc("whatever deserves a look, such as doubtful text")]
    skipped: NotRequired[list[SkippedAudio]]
    words: NotRequired[Annotated[list[TranscriptionWord], doc("with timestamp_granularities=word")]]
    logprobs: NotRequired[Annotated[list[TranscriptionLogprob], doc("with include=logprobs")]]
    srt: NotRequired[Annotated[str, doc("with include=srt")]]
    vtt: NotRequired[Annotated[str, doc("with include=vtt")]]


_OptionalSegments = Annotated[
    list[TranscriptionSegment], doc("with timestamp_granularities=segment, spk or separate channels")
]


class TranscriptionResponse(TranscriptKeys):
    """The reply for response_format=json."""

    segments: NotRequired[_OptionalSegments]
    usage: DurationUsage


class _DescribedTranscript(TranscriptKeys):
    task: Task
    language: Annotated[str, doc("its code; empty if not known")]
    duration: Seconds
    usage: DurationUsage


class VerboseTranscriptionResponse(_DescribedTranscript):
    """The reply for response_format=verbose_json."""

    segments: list[TranscriptionSegment]


class DiarizedTranscriptionResponse(_DescribedTranscript):
    """The reply for response_format=diarized_json."""

    segments: list[DiarizedSegment]


class _EventHeader(TypedDict):
    id: str
    object: Literal["transcription.chunk", "translation.chunk"]
    created: Annotated[int, doc("in Unix time")]
    model: str


class TranscriptionDeltaContent(TypedDict):
    content: str


class TranscriptionChoice(TypedDict):
    """A delta once more, where vLLM's clients read it."""

    index: Literal[0]
    delta: TranscriptionDeltaContent
    finish_reason: NotRequired[Annotated[Literal["stop", "length"], doc("in the last delta, which is empty")]]
    stop_reason: NotRequired[None]


_NoChoices = Annotated[list[TranscriptionChoice], doc("always empty")]


class TranscriptionDeltaEvent(_EventHeader):
    """Text that is final. The deltas join to the whole text."""

    type: Literal["transcript.text.delta"]
    delta: str
    progress: Annotated[float, doc("the share of the recording that is done, from 0 to 1")]
    choices: list[TranscriptionChoice]
    logprobs: NotRequired[Annotated[list[TranscriptionLogprob], doc("with include=logprobs")]]
    usage: NotRequired[Annotated[TokenUsage, doc("so far; with stream_continuous_usage_stats")]]


class TranscriptionSegmentEvent(DiarizedSegment):
    """A segment of diarized_json. These follow the text, and have the segment's own `id`."""

    object: Literal["transcription.chunk", "translation.chunk"]
    created: Annotated[int, doc("in Unix time")]
    model: str
    choices: _NoChoices


class TranscriptionDoneEvent(_EventHeader, TranscriptKeys):
    """The last event, with the whole transcript."""

    type: Literal["transcript.text.done"]
    segments: NotRequired[_OptionalSegments]
    choices: _NoChoices
    usage: TokenUsage


# For the OpenAPI document: what `transcription_response` gives.
TRANSCRIPT_TYPES = (TranscriptionResponse, VerboseTranscriptionResponse, DiarizedTranscriptionResponse)
TRANSCRIPT_HEADERS = {WARNINGS_HEADER: "for text, srt, vtt and tsv: any warnings, as a JSON list"}


def transcription_response(transcript: Transcript, reply: Reply) -> Response:
    """Renders a whole reply. Text and subtitles have no place for warnings, so a header carries them."""
    body = render(transcript, reply.format, reply.extras, **reply.subtitles)
    if reply.format not in TEXT_MEDIA_TYPES:
        return Response(body, media_type="application/json")
    warnings = warnings_for(transcript, reply.format)
    headers = {WARNINGS_HEADER: _warnings_header(warnings)} if warnings else None
    return Response(body, headers=headers, media_type=TEXT_MEDIA_TYPES[reply.format])


def _warnings_header(warnings: list[str]) -> str:
    """Returns as many warnings as fit, in JSON, and says how many were left out."""
    listed = warnings
    while len(json.dumps(listed)) > _MAX_WARNINGS_HEADER_BYTES:
        listed = listed[: len(listed) // 2]
    if num_left_out := len(warnings) - len(listed):
        listed = [*listed, f"{num_left_out} more; response_format=json lists them all"]
    return json.dumps(listed)


async def transcription_events(
    outputs: AsyncIterator[tuple[Delta | Transcript, float]], params: TranscriptionParams, model: str
) -> AsyncGenerator[Mapping[str, object]]:
    """Turns the transcriber's stream and its progress into events that OpenAI's and vLLM's clients read."""
    task = params.options.task
    header: _EventHeader = {
        "id": f"{task}-{request_id.get()}",
        "object": "translation.chunk" if task == "translate" else "transcription.chunk",
        "created": int(time.time()),
        "model": model,
    }
    async for output, progress in outputs:
        if isinstance(output, Delta):
            yield _delta_event(header, output, progress, params)
            continue
        if params.reply.format == "diarized_json":
            for segment in diarized_segments(output):
                yield {**header, **segment, "choices": []}
        totals = Delta("", (), output.prompt_tokens, len(output.tokens))
        last_delta = _delta_event(header, totals, 1.0, params)
        last_delta["choices"][0].update({"finish_reason": output.finish_reason, "stop_reason": None})
        yield last_delta
        yield {
            **header,
            "type": "transcript.text.done",
            **summary(output, params.reply.extras, **params.reply.subtitles),
            "choices": [],
            "usage": _token_usage(totals),
        }


def _delta_event(
    header: _EventHeader, delta: Delta, progress: float, params: TranscriptionParams
) -> TranscriptionDeltaEvent:
    event: TranscriptionDeltaEvent = {
        **header,  # type: ignore[typeddict-item]  # mypy wants the optional keys from it too
        "type": "transcript.text.delta",
        "delta": delta.text,
        "progress": round(progress, 4),
        "choices": [{"index": 0, "delta": {"content": delta.text}}],
    }
    if "logprobs" in params.reply.extras:
        event["logprobs"] = cast(list[TranscriptionLogprob], logprob_entries(delta.logprobs))
    if params.continuous_usage:
        event["usage"] = _token_usage(delta)
    return event


def _token_usage(counts: Delta) -> TokenUsage:
    return {
        "type": "tokens",
        "input_tokens": counts.prompt_tokens,
        "prompt_tokens": counts.prompt_tokens,
        "output_tokens": counts.output_tokens,
        "completion_tokens": counts.output_tokens,
        "total_tokens": counts.prompt_tokens + counts.output_tokens,
    }
