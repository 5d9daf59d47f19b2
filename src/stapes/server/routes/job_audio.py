"""A job's recording for a player: as it was uploaded, or the transcribed track decoded."""

import asyncio
import mimetypes
import re
from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException

from stapes.audio.containers.selection import TrackChoice
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.server import openapi
from stapes.server.jobs.tickets import job_id_of, make_ticket
from stapes.server.jobs.wav import wav_data, wav_header
from stapes.server.protocol.jobs import TicketResponse, UploadQuery
from stapes.server.query import query_fields, refuse_query
from stapes.server.responses import DeferredResponse, Responder, json_response
from stapes.server.routes.jobs import ERROR, NOT_FOUND, JobId, find_job, jobs_of
from stapes.server.state import state_of

UPLOAD_PATH = "/v1/audio/upload"

router = APIRouter(tags=["Jobs"])

# An upload may hold anything, so no browser must take it for a page or a script of ours.
_HEADERS = {
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# A player asks for all the rest of a file, and stops reading when it has enough. That reply would stay open,
# and hold up a shutdown.
_MAX_OPEN_RANGE_BYTES = 2 << 20
_BLOCK_SAMPLES = 30 * SAMPLE_RATE


@router.get(
    "/v1/audio/jobs/{id}/ticket",
    openapi_extra=openapi.operation(
        "The ticket.", openapi.json_content(TicketResponse), errors=(400, 503), responses=NOT_FOUND
    ),
    dependencies=[Depends(refuse_query)],
)
async def create_job_ticket(request: Request, id: JobId) -> Response:
    """Gives a ticket with which a player can fetch a job's recording."""
    job = await find_job(request, id)
    return json_response(TicketResponse(ticket=make_ticket(jobs_of(request).store.ticket_secret, job.id)))


@router.get(
    UPLOAD_PATH,
    openapi_extra=openapi.operation(
        "The file. A `Range` header gets a part of it.",
        openapi.text_content("*/*"),
        query=UploadQuery,
        errors=(400, 503),
        responses={404: openapi.response("The ticket is wrong, or no longer holds.", ERROR)},
    ),
)
async def retrieve_upload(request: Request) -> Response:
    """Gives a job's recording as it was uploaded. The ticket stands in for the API key."""
    jobs, query = jobs_of(request), UploadQuery.parse(UploadQuery.decode(query_fields(request)))
    job_id = job_id_of(jobs.store.ticket_secret, query.ticket)
    job = await jobs.call(jobs.store.find_any, job_id) if job_id else None
    # A ticket stands in for its job's key, so it is withdrawn together with that key.
    owners = request.app.state.owners
    if job is None or job.owner not in owners or not await jobs.call(jobs.store.audio_path(job).exists):
        raise HTTPException(404, "the ticket is wrong or has expired, or its job or its key is gone")
    headers = MutableHeaders(raw=request.scope["headers"])
    if rest := re.fullmatch(r"bytes=(\d{1,18})-", headers.get("range", "")):
        headers["range"] = f"{rest[0]}{int(rest[1]) + _MAX_OPEN_RANGE_BYTES - 1}"
    media_type = mimetypes.guess_type(job.filename)[0] or ""
    if not re.fullmatch(r"(audio|video)/[\w.-]+", media_type):
        media_type = "application/octet-stream"
    return FileResponse(
        jobs.store.audio_path(job), headers=_HEADERS, media_type=media_type, filename=job.filename or job.id
    )


@router.get(
    "/v1/audio/jobs/{id}/audio",
    openapi_extra=openapi.operation(
        "One channel of 16 bits at 16 kHz.",
        openapi.text_content("audio/wav"),
        errors=(400, 503),
        responses=NOT_FOUND,
    ),
    dependencies=[Depends(refuse_query)],
)
async def retrieve_job_audio(request: Request, id: JobId) -> Response:
    """Gives the sound that a job transcribes as WAV, for a player that cannot find it in the upload."""
    job = await find_job(request, id)
    path, track = jobs_of(request).store.audio_path(job), TrackChoice(job.audio_track)

    async def send(responder: Responder) -> None:
        try:
            with path.open("rb") as upload:
                recording = await state_of(request).decoders.decode(upload, track=track)
        except FileNotFoundError:
            raise HTTPException(404, "the job's recording has been deleted") from None
        with recording:
            await responder.send(StreamingResponse(_as_wav(recording), 200, _HEADERS, "audio/wav"))

    return DeferredResponse(lambda responder: responder.run_until_disconnect(send(responder)))


async def _as_wav(recording: Recording) -> AsyncIterator[bytes]:
    yield wav_header(recording.num_samples)
    for start in range(0, recording.num_samples, _BLOCK_SAMPLES):
        yield wav_data(await asyncio.to_thread(recording.read, start, start + _BLOCK_SAMPLES))
