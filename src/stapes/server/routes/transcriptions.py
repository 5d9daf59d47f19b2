"""POST /v1/audio/transcriptions, /v1/audio/translations, /asr and /detect-language."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from stapes.config.limits import Share
from stapes.models.interfaces import Task
from stapes.server import openapi
from stapes.server.multipart import read_form, text_length
from stapes.server.protocol import transcription_replies as replies
from stapes.server.protocol.form import FormItem
from stapes.server.protocol.funasr import AsrRequest, AsrResponse, asr_response
from stapes.server.protocol.transcriptions import (
    AudioRequest,
    TranscriptionParams,
    TranscriptionRequest,
    with_default_language,
)
from stapes.server.protocol.webservice import (
    FILE_FIELD,
    DetectedLanguage,
    DetectLanguageRequest,
    WebserviceRequest,
    detected_language,
    webservice_response,
)
from stapes.server.registry import ModelEntry, ModelRegistry
from stapes.server.request_context import share_of
from stapes.server.responses import DeferredResponse, Responder, json_response
from stapes.server.state import ServerState, state_of
from stapes.server.transcribing import Upload, open_upload
from stapes.speech.language_changes import likeliest
from stapes.speech.transcript import Delta, Transcript
from stapes.utils.threads import off_loop

router = APIRouter(tags=["Audio"])

_MIN_PROGRESS_SECONDS = 30  # A shorter recording is one window, so it has no progress to tell of.

_OPENAI_OPERATION = openapi.operation(
    "The transcript in the chosen `response_format`, or with `stream` its events.",
    openapi.json_content(*replies.TRANSCRIPT_TYPES)
    | openapi.text_content(*replies.TEXT_MEDIA_TYPES.values())
    | openapi.event_content(
        replies.TranscriptionDeltaEvent, replies.TranscriptionSegmentEvent, replies.TranscriptionDoneEvent
    ),
    headers=replies.TRANSCRIPT_HEADERS,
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
        "The transcript. With `audio_file`, it is in the format `output`.",
        openapi.json_content(AsrResponse, replies.VerboseTranscriptionResponse)
        | openapi.text_content(*replies.TEXT_MEDIA_TYPES.values()),
        headers=replies.TRANSCRIPT_HEADERS,
        body=openapi.form_content(AsrRequest, WebserviceRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def create_funasr_transcription(request: Request) -> Response:
    """Transcribes a recording for FunASR's clients, or with `audio_file` for whisper-asr-webservice's."""
    return DeferredResponse(partial(_handle, request, AsrRequest, "transcribe"))


@router.post(
    "/detect-language",
    openapi_extra=openapi.operation(
        "The main language.",
        openapi.json_content(DetectedLanguage),
        body=openapi.form_content(DetectLanguageRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def detect_language(request: Request) -> Response:
    """Tells which language is spoken, for whisper-asr-webservice's clients."""
    state = state_of(request)

    async def detect(form: DetectLanguageRequest, responder: Responder) -> None:
        async with state.registry.use(state.registry.get(form.model)) as model:
            with await state.decoders.decode(form.file, raw=not form.encode) as recording:
                language = likeliest(await model.transcriber.detect_language(recording))
        await responder.send(json_response(detected_language(language)))

    async def handle(responder: Responder) -> None:
        async with read_form(request, state.limits) as items:
            form = DetectLanguageRequest.parse(DetectLanguageRequest.decode(items))
            await responder.run_until_disconnect(detect(form, responder))

    return DeferredResponse(handle)


async def _handle(request: Request, schema: type[AudioRequest], task: Task, responder: Responder) -> None:
    """Reads and checks the form, and then transcribes for as long as the client stays."""
    state = state_of(request)
    async with read_form(request, state.limits) as items:
        if schema is AsrRequest and any(name == FILE_FIELD for name, _ in items):
            schema = WebserviceRequest
        entry, params = await off_loop(
            text_length(items), partial(_parse, items, schema, task, state.registry)
        )
        await responder.run_until_disconnect(
            _transcribe(state, entry, schema, params, share_of(request), responder)
        )


def _parse(
    items: list[FormItem], schema: type[AudioRequest], task: Task, registry: ModelRegistry
) -> tuple[ModelEntry, TranscriptionParams]:
    """Validates the form. The model is found first, since it supplies the default language."""
    fields = {"task": task} | schema.decode(items)
    entry = registry.get(fields.get("model"))
    return entry, schema.parse(with_default_language(fields, entry.language)).to_params()


async def _transcribe(
    state: ServerState,
    entry: ModelEntry,
    schema: type[AudioRequest],
    params: TranscriptionParams,
    share: Share,
    responder: Responder,
) -> None:
    """Decodes the upload, transcribes it, and sends the reply whole or as a stream."""
    async with state.registry.use(entry) as model:
        model.transcriber.check(params.options)
        start = time.monotonic()
        async with open_upload(params, model.transcriber, state.decoders, share) as upload:
            if params.stream:
                async with aclosing(_stream_with_progress(upload)) as outputs:
                    await responder.stream(replies.transcription_events(outputs, params, model.name))
                return
            transcript = await upload.transcribe()
    # On a thread, since the reply for a long recording would hold up the event loop.
    if schema is AsrRequest:
        response = await asyncio.to_thread(asr_response, transcript, params, time.monotonic() - start)
    else:
        render = webservice_response if schema is WebserviceRequest else replies.transcription_response
        response = await asyncio.to_thread(render, transcript, params.reply)
    await responder.send(response)


async def _stream_with_progress(upload: Upload) -> AsyncGenerator[tuple[Delta | Transcript, float]]:
    """Gives each output with the share that is done. Progress without text comes as an empty delta."""
    progress, last = 0.0, Delta("", (), 0, 0)
    outputs: asyncio.Queue[Delta | Transcript | Exception | None] = asyncio.Queue(1)

    def on_progress(seconds: float, duration: float) -> None:
        nonlocal progress
        progress = min(progress + seconds / duration, 1)
        if outputs.empty() and duration > _MIN_PROGRESS_SECONDS:
            outputs.put_nowait(None)

    async def transcribe() -> None:
        try:
            async with aclosing(upload.stream(on_progress)) as stream:
                async for output in stream:
                    await outputs.put(output)
        except Exception as error:
            await outputs.put(error)

    task = asyncio.create_task(transcribe())
    try:
        while isinstance(output := await outputs.get(), Delta | None):
            last = output or replace(last, text="", logprobs=())
            yield last, progress
        if isinstance(output, Exception):
            raise output
        yield output, progress
    finally:
        task.cancel()
        await asyncio.wait([task])
