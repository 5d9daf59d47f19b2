"""/v1/audio/jobs/{id}/paragraphs: reading a job's text for an editor, and storing its edits."""

from functools import partial

from fastapi import APIRouter, Depends, Request, Response
from msgspec import msgpack
from starlette.exceptions import HTTPException

from stapes.errors import InvalidRequestError
from stapes.server import openapi
from stapes.server.jobs.editions import first_edition, text_of, with_changes
from stapes.server.jobs.results import current_edition, model_transcript, text_so_far
from stapes.server.jobs.store import Result
from stapes.server.json_body import read_json_object
from stapes.server.protocol.jobs import JobResponse
from stapes.server.protocol.paragraphs import Edition, EditRequest, ParagraphsResponse
from stapes.server.query import refuse_query
from stapes.server.responses import json_response
from stapes.server.routes.jobs import ERROR, NOT_FOUND, JobId, described, find_job, jobs_of, result_of
from stapes.server.state import state_of
from stapes.speech.formats import warnings_for
from stapes.speech.transcript import Transcript
from stapes.utils.threads import off_loop

router = APIRouter(prefix="/v1/audio/jobs", tags=["Jobs"], dependencies=[Depends(refuse_query)])

# An edition is read whole for each save, so it may grow only this far past the model's own transcript. The
# limits on jobs do not apply, since a correction must not be lost to someone else's upload.
_MAX_GROWTH_BYTES = 1 << 18


@router.get(
    "/{id}/paragraphs",
    openapi_extra=openapi.operation(
        "The text, or that so far.",
        openapi.json_content(ParagraphsResponse),
        errors=(400, 503),
        responses=NOT_FOUND | {409: openapi.response("The job has failed or was cancelled.", ERROR)},
    ),
)
async def retrieve_job_paragraphs(request: Request, id: JobId) -> Response:
    """Gives a job's text as paragraphs of timed words, with its edits."""
    jobs, job = jobs_of(request), await find_job(request, id)

    def reply(transcript: Transcript, edition: Edition, revision: int | None) -> Response:
        body: ParagraphsResponse = {
            "object": "transcription.paragraphs",
            "revision": revision,
            "languages": transcript.languages,
            "warnings": warnings_for(transcript, "verbose_json"),
            "awaits_speakers": bool(so_far and so_far.awaits_speakers),
            **edition,
        }
        return json_response(body)

    if so_far := await jobs.call(text_so_far, jobs.store, job):
        transcript = so_far.transcript
        return await off_loop(
            len(transcript.text), lambda: reply(transcript, first_edition(transcript), None)
        )
    result = await result_of(job, jobs)
    return await off_loop(
        len(result.transcript),
        lambda: reply(model_transcript(result), current_edition(result), result.revision),
    )


@router.post(
    "/{id}/paragraphs",
    openapi_extra=openapi.operation(
        "The edit is safely on disk. The job has its new `revision`.",
        openapi.json_content(JobResponse),
        body=openapi.json_content(EditRequest),
        errors=openapi.POST_ERRORS,
        responses=NOT_FOUND | {409: openapi.response("The job has another revision, or no result.", ERROR)},
    ),
)
async def edit_job_paragraphs(request: Request, id: JobId) -> Response:
    """Changes a job's text or its speakers. Every format of its result then has the change."""
    jobs, job = jobs_of(request), await find_job(request, id)
    fields, size = await read_json_object(request, state_of(request).limits)
    edit = await off_loop(size, partial(EditRequest.parse, fields))
    result = await result_of(job, jobs)
    if edit.revision == result.revision:
        edition, text = await off_loop(len(result.transcript), partial(_applied, result, edit))
        if await jobs.call(jobs.store.save_edition, job, result, edition, text):
            # The job may have had yet another edit by now, which the caller must not take for its own.
            return json_response(
                {**described(await find_job(request, id), jobs), "revision": edit.revision + 1}
            )
    raise HTTPException(409, f"the text is no longer at revision {edit.revision}; fetch it again")


def _applied(result: Result, edit: EditRequest) -> tuple[bytes, str]:
    earlier = current_edition(result)
    if not earlier["paragraphs"] and result.edition is None:
        raise InvalidRequestError("the job has no text to edit", "changes")
    edition = with_changes(earlier, edit)
    if len(stored := msgpack.encode(edition)) > 2 * len(result.transcript) + _MAX_GROWTH_BYTES:
        raise InvalidRequestError("the text would be far longer than what the recording holds", "changes")
    return stored, text_of(edition)
