"""POST /v1/audio/transcriptions, /v1/audio/translations and FunASR's /asr."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response

from stapes.audio.decoder_pool import DecoderPool
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Share
from stapes.errors import InvalidRequestError, shown
from stapes.models.interfaces import Task
from stapes.server import openapi
from stapes.server.multipart import read_form
from stapes.server.protocol import transcription_replies as replies
from stapes.server.protocol.form import FormItem
from stapes.server.protocol.funasr import AsrRequest, AsrResponse, asr_response
from stapes.server.protocol.transcriptions import (
    AudioRequest,
    TranscriptionParams,
    TranscriptionRequest,
    with_default_language,
)
from stapes.server.registry import ModelRegistry, ServedModel
from stapes.server.request_context import share_of
from stapes.server.responses import DeferredResponse, Responder
from stapes.server.state import state_of
from stapes.speech.speakers.known import known_voice, with_names
from stapes.speech.speakers.voices import Vectors
from stapes.speech.transcript import Delta, Transcript
from stapes.utils.threads import close_quickly, off_loop

router = APIRouter(tags=["Audio"])

_OPENAI_OPERATION = openapi.operation(
    "The transcript in the chosen `response_format`, or with `stream` its events.",
    openapi.json_content(
        replies.TranscriptionResponse,
        replies.VerboseTranscriptionResponse,
        replies.DiarizedTranscriptionResponse,
    )
    | openapi.text_content(*replies.TEXT_MEDIA_TYPES.values())
    | openapi.event_content(
        replies.TranscriptionDeltaEvent, replies.TranscriptionSegmentEvent, replies.TranscriptionDoneEvent
    ),
    headers={replies.WARNINGS_HEADER: "for text, srt, vtt and tsv: any warnings, as a JSON list"},
    body=openapi.form_content(TranscriptionRequest),
    errors=openapi.POST_ERRORS,
)


@router.post("/v1/audio/transcriptions", openapi_extra=_OPENAI_OPERATION)
async def create_transcription(request: Request) -> Response:
    """Transcribes a recording of any length. Closing the connection stops the work."""
    return DeferredResponse(partial(_handle, request, TranscriptionRequest, "transcribe"))


@router.post("/v1/audio/translations", openapi_extra=_OPENAI_OPERATION)
async def create_translation(request: Request) -> Response:
    """Translates a recording into English text."""
    return DeferredResponse(partial(_handle, request, TranscriptionRequest, "translate"))


@router.post(
    "/asr",
    openapi_extra=openapi.operation(
        "The transcript.",
        openapi.json_content(AsrResponse),
        body=openapi.form_content(AsrRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def create_funasr_transcription(request: Request) -> Response:
    """Transcribes a recording, and replies in the shape that FunASR's clients read."""
    return DeferredResponse(partial(_handle, request, AsrRequest, "transcribe"))


async def _handle(request: Request, schema: type[AudioRequest], task: Task, responder: Responder) -> None:
    """Reads and checks the form, and then transcribes for as long as the client stays."""
    state = state_of(request)
    async with read_form(request, state.limits) as items:
        text_length = sum(len(value) for _, value in items if isinstance(value, str))
        model, params = await off_loop(text_length, partial(_parse, items, schema, task, state.registry))
        model.transcriber.check(params.options)
        await responder.run_until_disconnect(
            _transcribe(model, state.decoders, params, share_of(request), responder, schema is AsrRequest)
        )


def _parse(
    items: list[FormItem], schema: type[AudioRequest], task: Task, registry: ModelRegistry
) -> tuple[ServedModel, TranscriptionParams]:
    """Validates the form. The model is found first, since it supplies the default language."""
    fields = schema.decode(items) | {"task": task}
    model = registry.get(fields.get("model"))
    return model, schema.parse(with_default_language(fields, model.language)).to_params()


async def _transcribe(
    model: ServedModel,
    decoders: DecoderPool,
    params: TranscriptionParams,
    share: Share,
    responder: Responder,
    is_funasr: bool,
) -> None:
    """Decodes the upload, transcribes it, and sends the reply whole or as a stream."""
    start, options = time.monotonic(), params.options
    voices = await _embed_known_speakers(model, decoders, params.known_speakers)
    separate = options.channels == "separate"
    with await decoders.decode(params.file, separate=separate, track=options.track) as recording:
        close_quickly(params.file)  # It may be gigabytes, and its transcript hours away.
        stored_seconds = recording.num_stored / SAMPLE_RATE  # A gap in the timeline yields no text.
        share.take(round(TRANSCRIPT_BYTES_PER_SECOND * stored_seconds * recording.channels))
        if params.stream:
            async with aclosing(_stream(model, recording, params, voices)) as outputs:
                await responder.stream(replies.transcription_events(outputs, params, model.name))
            return
        transcript = await model.transcriber.transcribe(recording, options)
        if voices:
            transcript = await with_names(transcript, recording, model.transcriber.speakers, voices)
    # On a thread, since the reply for a long recording would hold up the event loop.
    if is_funasr:
        response = await asyncio.to_thread(asr_response, transcript, params, time.monotonic() - start)
    else:
        response = await asyncio.to_thread(replies.transcription_response, transcript, params)
    await responder.send(response)


async def _stream(
    model: ServedModel, recording: Recording, params: TranscriptionParams, voices: dict[str, Vectors]
) -> AsyncGenerator[Delta | Transcript]:
    """Gives the transcriber's stream, with the known speakers' names in its final transcript."""
    async with aclosing(model.transcriber.stream(recording, params.options)) as outputs:
        async for output in outputs:
            if voices and isinstance(output, Transcript):
                output = await with_names(output, recording, model.transcriber.speakers, voices)
            yield output


async def _embed_known_speakers(
    model: ServedModel, decoders: DecoderPool, references: dict[str, bytes]
) -> dict[str, Vectors]:
    """Returns the voice embeddings of each known speaker's reference recording, by name."""
    voices = {}
    if references:
        await model.transcriber.speakers.load()
    for name, data in references.items():
        try:
            with await decoders.decode(io.BytesIO(data)) as recording:
                voices[name] = await known_voice(recording, model.transcriber.speakers)
        except InvalidRequestError as error:
            message = f"the reference for {shown(name)} cannot be used: {error}"
            raise InvalidRequestError(message, "known_speaker_references[]") from None
    return voices
