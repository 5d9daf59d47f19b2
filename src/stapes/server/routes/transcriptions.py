"""POST /v1/audio/transcriptions, /v1/audio/translations and FunASR's /asr."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.datastructures import FormData

from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Share
from stapes.errors import InvalidRequestError
from stapes.server.middleware.admission import share_of
from stapes.server.multipart import read_upload
from stapes.server.protocol.transcriptions import (
    SpeechForm,
    event_frames,
    read_form,
    read_funasr_form,
    whole_reply,
)
from stapes.server.responses import Connection, Exchange
from stapes.server.state import Service
from stapes.speech.diarization import Vectors
from stapes.speech.known_speakers import known_voice, with_names
from stapes.speech.transcript import Delta, Transcript
from stapes.utils.threads import off_loop


def transcription_routes(service: Service) -> APIRouter:
    router = APIRouter()
    read = partial(read_form, default_language=service.language)
    read_funasr = partial(read_funasr_form, default_language=service.language)

    @router.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return Exchange(partial(_receive, service, request, partial(read, task="transcribe")))

    @router.post("/v1/audio/translations")
    async def translate(request: Request) -> Response:
        return Exchange(partial(_receive, service, request, partial(read, task="translate")))

    @router.post("/asr")
    async def recognise(request: Request) -> Response:
        return Exchange(partial(_receive, service, request, read_funasr))

    return router


async def _receive(
    service: Service, request: Request, read: Callable[[FormData], SpeechForm], connection: Connection
) -> None:
    async with read_upload(request, service.limits) as fields:
        size = sum(len(value) for _, value in fields.multi_items() if isinstance(value, str))
        form = await off_loop(size, partial(read, fields))
        service.names.check(form.model)
        service.transcriber.check(form.options)
        await connection.while_open(_answer(service, form, share_of(request), connection))


async def _answer(service: Service, form: SpeechForm, share: Share, connection: Connection) -> None:
    start = time.monotonic()
    known = await _known_voices(service, form)
    separate = form.options.channels == "separate"
    with await service.decoders.decode(form.file, separate=separate, track=form.options.track) as recording:
        form.file.close()  # It may be gigabytes, and its transcript hours away.
        stored_seconds = recording.num_stored / SAMPLE_RATE  # A gap in the timeline yields no text.
        share.take(round(TRANSCRIPT_BYTES_PER_SECOND * stored_seconds * recording.channels))
        if form.stream:
            async with aclosing(_stream(service, recording, form, known)) as events:
                await connection.stream(event_frames(events, form, service.names.first))
            return
        transcript = await service.transcriber.transcribe(recording, form.options)
        if known:
            transcript = await with_names(transcript, recording, service.transcriber.engine, known)
    # The subtitles of a long recording would hold up the event loop.
    await connection.reply(await asyncio.to_thread(whole_reply, transcript, form, time.monotonic() - start))


async def _stream(
    service: Service, recording: Recording, form: SpeechForm, known: dict[str, Vectors]
) -> AsyncGenerator[Delta | Transcript]:
    async with aclosing(service.transcriber.stream(recording, form.options)) as events:
        async for event in events:
            if known and isinstance(event, Transcript):
                event = await with_names(event, recording, service.transcriber.engine, known)
            yield event


async def _known_voices(service: Service, form: SpeechForm) -> dict[str, Vectors]:
    voices = {}
    for name, data in form.known_speakers.items():
        try:
            with await service.decoders.decode(io.BytesIO(data)) as reference:
                voices[name] = await known_voice(reference, service.transcriber.engine)
        except InvalidRequestError as error:
            message = f"the reference for {name[:40]!r} cannot be used: {error}"
            raise InvalidRequestError(message, "known_speaker_references[]") from None
    return voices
