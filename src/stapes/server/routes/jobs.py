"""/v1/audio/jobs: transcriptions that are stored, and whose results are fetched later."""

import json
import time
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from stapes.errors import UnavailableError, shown
from stapes.server import openapi
from stapes.server.jobs.results import current_transcript
from stapes.server.jobs.runner import Jobs
from stapes.server.jobs.store import Job, Result, Submission
from stapes.server.json_body import read_json_object
from stapes.server.multipart import filename_of, read_form, text_length
from stapes.server.protocol import transcription_replies as replies
from stapes.server.protocol.errors import ErrorResponse
from stapes.server.protocol.form import FormItem
from stapes.server.protocol.jobs import (
    JobList,
    JobRequest,
    JobResponse,
    JobUpdate,
    ListQuery,
    ResultQuery,
    stored_reply,
)
from stapes.server.protocol.transcriptions import TranscriptionParams, with_default_language
from stapes.server.query import query_fields, refuse_query
from stapes.server.registry import ModelEntry, ModelRegistry
from stapes.server.request_context import owner_of
from stapes.server.responses import json_response
from stapes.server.state import state_of
from stapes.utils.threads import off_loop

router = APIRouter(prefix="/v1/audio/jobs", tags=["Jobs"])

JobId = Annotated[str, Path(description="the id that the job was given")]
ERROR = openapi.json_content(ErrorResponse)
NOT_FOUND = {404: openapi.response("This key has no such job.", ERROR)}
_ONE_JOB = openapi.operation(
    "The job.", openapi.json_content(JobResponse), errors=(400, 503), responses=NOT_FOUND
)


@router.post(
    "",
    openapi_extra=openapi.operation(
        "The job is safely on disk.",
        openapi.json_content(JobResponse),
        body=openapi.form_content(JobRequest),
        errors=openapi.POST_ERRORS,
        responses={507: openapi.response("The jobs have reached a limit, or the disk is full.", ERROR)},
    ),
)
async def create_job(request: Request) -> Response:
    """Stores a recording, to be transcribed in the background."""
    state, jobs = state_of(request), jobs_of(request)
    async with read_form(request, state.limits) as items:
        entry, form, params = await off_loop(text_length(items), partial(_parse, items, state.registry))
        if entry.loaded:  # Otherwise the job finds out, since loading may take minutes.
            entry.loaded.transcriber.check(params.options)
        submission = Submission(
            owner=owner_of(request),
            model=entry.full_name,
            model_name=entry.names[0],
            filename=filename_of(params.file),
            priority=params.options.priority,
            form=form,
            reply=stored_reply(params.reply),
        )
        job = await jobs.call(jobs.store.add, submission, params.file)
    jobs.wake()
    return json_response(described(job, jobs))


def _parse(
    items: list[FormItem], registry: ModelRegistry
) -> tuple[ModelEntry, dict[str, Any], TranscriptionParams]:
    """Also returns the fields to store, with the seed and the language that every run must have."""
    fields = JobRequest.decode(items)
    entry = registry.get(fields.get("model"))
    fields = with_default_language(fields, entry.language)
    params = JobRequest.parse(fields).to_params()
    form = {name: value for name, value in fields.items() if name != "file"}
    return entry, form | {"seed": params.options.sampling.seed}, params


@router.get(
    "",
    openapi_extra=openapi.operation(
        "A page of this key's jobs.", openapi.json_content(JobList), query=ListQuery, errors=(400, 503)
    ),
)
async def list_jobs(request: Request) -> Response:
    """Lists the jobs."""
    jobs, query = jobs_of(request), ListQuery.parse(ListQuery.decode(query_fields(request)))
    found = await jobs.call(
        jobs.store.page,
        owner_of(request),
        query.after,
        query.limit + 1,
        newest_first=query.order == "desc",
        search=query.search,
    )
    data = [described(job, jobs) for job in found[: query.limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    has_more = len(found) > query.limit
    return json_response(JobList(object="list", data=data, first_id=first, last_id=last, has_more=has_more))


@router.get("/{id}", openapi_extra=_ONE_JOB, dependencies=[Depends(refuse_query)])
async def retrieve_job(request: Request, id: JobId) -> Response:
    """Gives a job's status and progress."""
    return json_response(described(await find_job(request, id), jobs_of(request)))


@router.post(
    "/{id}",
    openapi_extra=openapi.operation(
        "The job.",
        openapi.json_content(JobResponse),
        body=openapi.json_content(JobUpdate),
        errors=openapi.POST_ERRORS,
        responses=NOT_FOUND,
    ),
    dependencies=[Depends(refuse_query)],
)
async def update_job(request: Request, id: JobId) -> Response:
    """Gives a job a title."""
    jobs, job = jobs_of(request), await find_job(request, id)
    fields, _ = await read_json_object(request, state_of(request).limits)
    await jobs.call(jobs.store.set_title, job, JobUpdate.parse(fields).title or None)
    return await retrieve_job(request, id)


@router.post("/{id}/stop", openapi_extra=_ONE_JOB, dependencies=[Depends(refuse_query)])
async def stop_job(request: Request, id: JobId) -> Response:
    """Ends an unfinished job, and keeps its audio and the text so far."""
    await jobs_of(request).stop_early(await find_job(request, id))
    return await retrieve_job(request, id)


@router.get(
    "/{id}/result",
    openapi_extra=openapi.operation(
        "The transcript.",
        openapi.json_content(*replies.TRANSCRIPT_TYPES)
        | openapi.text_content(*replies.TEXT_MEDIA_TYPES.values()),
        headers=replies.TRANSCRIPT_HEADERS,
        query=ResultQuery,
        errors=(400, 503),
        responses=NOT_FOUND | {409: openapi.response("The job has no result.", ERROR)},
    ),
)
async def retrieve_job_result(request: Request, id: JobId) -> Response:
    """Gives a job's transcript in any format, with its edits, without running the model again."""
    query = ResultQuery.parse(ResultQuery.decode(query_fields(request)))
    job = await find_job(request, id)
    reply, result = query.to_reply(job.reply), await result_of(job, jobs_of(request))
    return await off_loop(
        len(result.transcript), lambda: replies.transcription_response(current_transcript(result), reply)
    )


@router.delete("/{id}", openapi_extra=_ONE_JOB, dependencies=[Depends(refuse_query)])
async def delete_job(request: Request, id: JobId) -> Response:
    """Cancels a job, and removes its audio and its text."""
    jobs, job = jobs_of(request), await find_job(request, id)
    await jobs.delete(job)
    left = await jobs.call(jobs.store.find, owner_of(request), id)
    return json_response({**described(left or job, jobs), "deleted": True})


def jobs_of(request: HTTPConnection) -> Jobs:
    state = state_of(request)
    if state.jobs is None:
        raise UnavailableError(f"this server takes no jobs: {state.why_no_jobs}")
    return state.jobs


async def find_job(request: Request, job_id: str) -> Job:
    jobs = jobs_of(request)
    if (job := await jobs.call(jobs.store.find, owner_of(request), job_id)) is None:
        raise HTTPException(404, f"there is no job {shown(job_id)}")
    return job


async def result_of(job: Job, jobs: Jobs) -> Result:
    if (result := await jobs.call(jobs.store.result, job)) is None:
        reason = f": {json.loads(job.error)['message']}" if job.error else ""
        raise HTTPException(409, f"the job has no result, since its status is {job.status}{reason}")
    return result


def described(job: Job, jobs: Jobs) -> JobResponse:
    is_stranded = job.finished_at is None and job.model not in jobs.models
    end = job.estimated_end if job.status == "running" else None
    return {
        "id": job.id,
        "object": "transcription.job",
        "status": job.status,
        "progress": round(job.progress, 4),
        "seconds_left": None if end is None else round(max(end - time.time(), 0), 1),
        "error": json.loads(job.error) if job.error else None,
        "warnings": [f"it waits for a server that runs {job.model_name!r}"] if is_stranded else [],
        "model": job.model_name,
        "filename": job.filename,
        "title": job.title,
        "revision": job.revision,
        "bytes": job.bytes,
        "duration": job.duration,
        "audio_track": job.audio_track,
        "created_at": int(job.created_at),
        "finished_at": None if job.finished_at is None else int(job.finished_at),
        "expires_at": None if job.expires_at is None else int(job.expires_at),
    }
