"""The forms and the replies of /v1/audio/jobs."""

import json
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from stapes.config.validation import ListOf, Range, Schema
from stapes.models.interfaces import Task
from stapes.server.protocol.base import Fixed, doc
from stapes.server.protocol.errors import ErrorInfo
from stapes.server.protocol.form import TextFields
from stapes.server.protocol.paragraphs import Label
from stapes.server.protocol.transcriptions import (
    Reply,
    ResponseFormat,
    TranscriptionRequest,
    check_extras,
)
from stapes.speech.formats import has_subtitles
from stapes.speech.subtitles.options import SubtitleOptions

_UnixTime = Annotated[int | None, doc("in Unix time")]


class JobRequest(TranscriptionRequest):
    """The form of a transcription. Its format is the default for the job's result."""

    reserved: ClassVar[tuple[str, ...]] = ()

    task: Task = Field("transcribe", description="translate gives English")
    stream: Annotated[bool, Fixed(False)] = False


class ListQuery(TextFields):
    limit: Annotated[int, Range(1, 1000)] = Field(20, description="the most jobs in the reply")
    after: str | None = Field(None, description="the last_id of the page before")
    order: Literal["desc", "asc"] = Field("desc", description="desc gives the newest first")
    search: str = Field(
        "", description="only the jobs with this in their title, filename or text, in any case"
    )


class JobUpdate(Schema):
    title: Label = Field(description="a name for people to read; an empty one removes it")


class ResultQuery(TextFields, SubtitleOptions):
    response_format: ResponseFormat | None = Field(None, description="(default: as in the job's form)")
    include: ListOf[Literal["logprobs", "srt", "vtt"]] = Field([], description="keys to add to a JSON reply")
    timestamp_granularities: ListOf[Literal["word", "segment"]] = Field(
        [], description="word adds `words` to a JSON reply, and segment adds `segments`"
    )

    def to_reply(self, stored: str) -> Reply:
        """What the job's form asked for holds too, where this format has a place for it."""
        own = json.loads(stored)
        name = self.response_format or own["format"]
        check_extras(name, self.include, self.timestamp_granularities)
        extras = {*self.include, *self.timestamp_granularities, *(own["extras"] if "json" in name else ())}
        self.refuse_unless(has_subtitles([name, *extras]))
        subtitles = own["subtitles"] | self.given(SubtitleOptions) if has_subtitles([name, *extras]) else {}
        return Reply(name, frozenset(extras), subtitles)


def stored_reply(reply: Reply) -> dict[str, Any]:
    return {"format": reply.format, "extras": sorted(reply.extras), "subtitles": reply.subtitles}


class JobResponse(TypedDict):
    id: str
    object: Literal["transcription.job"]
    status: Literal["queued", "running", "completed", "stopped", "failed", "cancelled"]
    progress: Annotated[float, doc("the share of the recording that is done, from 0 to 1")]
    seconds_left: Annotated[float | None, doc("an estimate, once a running job has made progress")]
    error: Annotated[ErrorInfo | None, doc("why it failed")]
    warnings: Annotated[list[str], doc("about the job; those about its text come with the result")]
    model: str
    filename: str
    title: str | None
    revision: Annotated[int, doc("how many times its text has been edited")]
    bytes: Annotated[int, doc("what its audio and its result take on disk")]
    duration: Annotated[float | None, doc("of the recording in seconds, once that is known")]
    audio_track: Annotated[int | None, doc("the track that it transcribes, if a player might play another")]
    created_at: Annotated[int, doc("in Unix time")]
    finished_at: _UnixTime
    expires_at: _UnixTime
    deleted: NotRequired[Annotated[Literal[True], doc("in the reply to DELETE")]]


class UploadQuery(TextFields):
    ticket: str = Field(description="from /v1/audio/jobs/{id}/ticket")


class TicketResponse(TypedDict):
    ticket: Annotated[str, doc("opens the job's recording at /v1/audio/upload for six hours")]


class JobList(TypedDict):
    object: Literal["list"]
    data: list[JobResponse]
    first_id: str | None
    last_id: str | None
    has_more: bool
