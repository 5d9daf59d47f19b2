"""POST /v1/audio/transcriptions, /v1/audio/translations and FunASR's /asr."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response

from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Share
from stapes.errors import InvalidRequestError
from stapes.server.multipart import read_upload
from stapes.server.protocol.transcriptions import (
    SpeechForm,
    event_frames,
    read_form,
    read_funasr_form,
    whole_reply,
)
from stapes.server.registry import ServedModel
from stapes.server.request_context import share_of
from stapes.server.responses import Connection, Exchange
from stapes.server.state import ServerState, state_of
from stapes.speech.diarization import Vectors
from stapes.speech.known_speakers import known_voice, with_names
from stapes.speech.transcript import Delta, Transcript
from stapes.utils.threads import off_loop

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def create_transcription(request: Request) -> Response:
    return Exchange(partial(_receive, request, partial(read_form, task="transcribe")))


@router.post("/v1/audio/translations")
async def create_translation(request: Request) -> Response:
    return Exchange(partial(_receive, request, partial(read_form, task="translate")))


@router.post("/asr")
async def funasr_transcription(request: Request) -> Response:
    return Exchange(partial(_receive, request, read_funasr_form))


async def _receive(request: Request, read: Callable[..., SpeechForm], connection: Connection) -> None:
    state = state_of(request)
    async with read_upload(request, state.limits) as fields:
        size = sum(len(value) for _, value in fields.multi_items() if isinstance(value, str))
        form = await off_loop(size, partial(read, fields, default_language=state.registry.default.language))
        model = state.registry.get(form.model)
        model.transcriber.check(form.options)
        await connection.while_open(_answer(state, model, form, share_of(request), connection))


async def _answer(
    state: ServerState, model: ServedModel, form: SpeechForm, share: Share, connection: Connection
) -> None:
    start = time.monotonic()
    known = await _known_voices(state, model, form)
    separate = form.options.channels == "separate"
    with await state.decoders.decode(form.file, separate=separate, track=form.options.track) as recording:
        form.file.close()  # It may be gigabytes, and its transcript hours away.
        stored_seconds = recording.num_stored / SAMPLE_RATE  # A gap in the timeline yields no text.
        share.take(round(TRANSCRIPT_BYTES_PER_SECOND * stored_seconds * recording.channels))
        if form.stream:
            async with aclosing(_stream(model, recording, form, known)) as events:
                await connection.stream(event_frames(events, form, model.name))
            return
        transcript = await model.transcriber.transcribe(recording, form.options)
        if known:
            transcript = await with_names(transcript, recording, model.transcriber.speakers, known)
    # The subtitles of a long recording would hold up the event loop.
    await connection.reply(await asyncio.to_thread(whole_reply, transcript, form, time.monotonic() - start))


async def _stream(
    model: ServedModel, recording: Recording, form: SpeechForm, known: dict[str, Vectors]
) -> AsyncGenerator[Delta | Transcript]:
    async with aclosing(model.transcriber.stream(recording, form.options)) as events:
        async for event in events:
            if known and isinstance(event, Transcript):
                event = await with_names(event, recording, model.transcriber.speakers, known)
            yield event


async def _known_voices(state: ServerState, model: ServedModel, form: SpeechForm) -> dict[str, Vectors]:
    voices = {}
    for name, data in form.known_speakers.items():
        try:
            with await state.decoders.decode(io.BytesIO(data)) as reference:
                voices[name] = await known_voice(reference, model.transcriber.speakers)
        except InvalidRequestError as error:
            message = f"the reference for {name[:40]!r} cannot be used: {error}"
            raise InvalidRequestError(message, "known_speaker_references[]") from None
    return voices
