"""Jobs on disk: a SQLite database, and a folder with each job's audio. docs/jobs.md describes the format.

Several servers may share one store. A server runs a job only while it holds a lock on the job's audio file,
which the system releases however that server ends. Every method blocks, and any thread may call it.
"""

import fcntl
import json
import math
import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

from msgspec import msgpack

from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, StapesError, UnavailableError, shown
from stapes.server.errors import NoRoomError, error_body
from stapes.server.jobs.schema import UNFINISHED, prepare, searchable
from stapes.speech.transcript import Transcript

Status = Literal["queued", "running", "completed", "stopped", "failed", "cancelled"]

# An upload must leave this much of the disk free, so that the accepted jobs can still store their results.
_DISK_RESERVE_BYTES, _DISK_RESERVE_SHARE = 1 << 30, 0.05
_CANCELLED_SECONDS = 24 * 3600  # for which a cancelled job is still listed
_LOCK_TIMEOUT_SECONDS = 30
_SEARCH_SLICE = 100  # jobs that a search reads at a time, so that others get their turn at the database
_JOB_ID = re.compile("job_[0-9a-f]{48}")


@dataclass(frozen=True)
class Job:
    number: int
    id: str
    owner: str
    status: Status
    model: str  # its full name, by which any server knows it
    model_name: str  # as replies give it
    filename: str
    bytes: int
    priority: int
    reply: str  # JSON: the format and the extras that its form asked for
    created_at: float
    finished_at: float | None
    expires_at: float | None
    duration: float | None
    progress: float
    error: str | None  # JSON
    title: str | None
    revision: int  # how many times its text has been edited
    estimated_end: float | None
    audio_track: int | None  # as in `Recording`


_COLUMNS = ", ".join(field.name for field in fields(Job))


@dataclass(frozen=True, kw_only=True)
class Submission:
    owner: str
    model: str
    model_name: str
    filename: str
    priority: int
    form: dict[str, Any]
    reply: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """A job's text as it is stored, in MessagePack."""

    transcript: bytes  # as the model gave it
    edition: bytes | None  # as it has been edited
    revision: int


class JobStore:
    def __init__(self, data_dir: Path, limits: RequestLimits) -> None:
        """Raises UnavailableError if the folder cannot be used."""
        self._limits, self._lock = limits, threading.Lock()
        self._folder = data_dir / "jobs"
        self._audio = self._folder / "audio"
        with _storing():
            for folder in (data_dir, self._folder, self._audio):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            path = self._folder / "jobs.sqlite"
            with _locked(self._folder, fcntl.LOCK_EX):  # Two new servers may start at once.
                if not path.exists():
                    path.touch(0o600)
                self._db = sqlite3.connect(path, _LOCK_TIMEOUT_SECONDS, check_same_thread=False)
                prepare(self._db)
            [self.ticket_secret] = self._db.execute("SELECT tickets FROM secrets").fetchone()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _storing(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock, _storing():
            return self._db.execute(query, values).fetchall()

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        return [Job(*row) for row in self._rows(f"SELECT {_COLUMNS} FROM jobs WHERE {condition}", *values)]

    # For the routes

    def add(self, submission: Submission, audio: BinaryIO) -> Job:
        """Store a new job. Once this returns, it survives a crash or a power cut."""
        with self.add_claimed(submission, audio) as (job, _):
            return job

    @contextmanager
    def add_claimed(self, submission: Submission, audio: BinaryIO) -> Iterator[tuple[Job, BinaryIO]]:
        """Store a new job, and give its audio file. No server runs the job until the block ends."""
        # Ids sort by age, so the id of a job that has been deleted still marks a place in the list.
        job_id = f"job_{time.time_ns():016x}{secrets.token_hex(16)}"
        size = audio.seek(0, os.SEEK_END) + len(json.dumps(submission.form))
        path = self._audio / job_id
        self._check_limits(size, *self._rows("SELECT jobs, bytes FROM totals")[0])
        with ExitStack() as stack:
            try:
                with _locked(self._audio, fcntl.LOCK_SH) as folder:  # which keeps `remove_strays` away
                    self._check_disk(size)
                    audio.seek(0)
                    file = stack.enter_context(open(path, "xb", opener=partial(os.open, mode=0o600)))
                    fcntl.flock(file, fcntl.LOCK_EX)
                    shutil.copyfileobj(audio, file)
                    file.flush()
                    os.fsync(file.fileno())
                    os.fsync(folder)
                    job = self._insert(job_id, size, submission)
            except (OSError, StapesError) as error:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # On a full disk, closing fails as the writing did.
                    stack.close()
                if isinstance(error, OSError):
                    raise NoRoomError(f"the job cannot be stored: {error.strerror}") from None
                raise
            yield job, file

    def grow(self, job: Job, size: int, duration: float) -> bool:
        """Count audio that is about to be appended to a claimed job. Return False if the job has ended."""
        with self._transaction() as db:
            self._check_limits(size, 0, *db.execute("SELECT bytes FROM totals").fetchone())
            self._check_disk(size)
            query = f"UPDATE jobs SET bytes = bytes + ?, duration = ? WHERE number = ? AND {UNFINISHED}"
            return db.execute(query, (size, duration, job.number)).rowcount > 0

    def _check_limits(self, size: int, jobs: int, stored: int) -> None:
        limits, remedy = self._limits, "; delete some jobs"
        if jobs >= limits.max_jobs:
            raise NoRoomError(limits.describe("max_jobs", "the server has its limit of {} jobs") + remedy)
        if stored + size > limits.max_job_bytes:
            raise NoRoomError(limits.describe("max_job_bytes", "the jobs would take over {} bytes") + remedy)

    def _check_disk(self, size: int) -> None:
        disk = shutil.disk_usage(self._audio)
        if disk.free - size < min(_DISK_RESERVE_BYTES, _DISK_RESERVE_SHARE * disk.total):
            raise NoRoomError(
                "the disk for jobs is nearly full; delete some jobs, or give another --data-dir"
            )

    def _insert(self, job_id: str, size: int, new: Submission) -> Job:
        form, retention = json.dumps(new.form), self._limits.job_retention_seconds
        values = vars(new) | {"id": job_id, "bytes": size, "reply": json.dumps(new.reply), "now": time.time()}
        values["retention"] = None if retention == math.inf else retention
        with self._transaction() as db:
            self._check_limits(size, *db.execute("SELECT jobs, bytes FROM totals").fetchone())
            number = db.execute(
                "INSERT INTO jobs (id, owner, status, model, model_name, filename, bytes, priority, reply,"
                " created_at, retention) VALUES (:id, :owner, 'queued', :model, :model_name, :filename,"
                " :bytes, :priority, :reply, :now, :retention)",
                values,
            ).lastrowid
            db.execute("INSERT INTO forms VALUES (?, ?)", (number, form))
            return Job(*db.execute(f"SELECT {_COLUMNS} FROM jobs WHERE number = ?", (number,)).fetchone())

    def find(self, owner: str, job_id: str) -> Job | None:
        return next(iter(self._jobs("id = ? AND owner = ?", job_id, owner)), None)

    def find_any(self, job_id: str) -> Job | None:
        """Whoever owns it, for the bearer of its ticket."""
        return next(iter(self._jobs("id = ?", job_id)), None)

    def page(
        self, owner: str, after: str | None, limit: int, *, newest_first: bool, search: str = ""
    ) -> list[Job]:
        """With `search`, only the jobs that have it in their title, their file's name or their text."""
        if after is not None and not _JOB_ID.fullmatch(after):
            raise InvalidRequestError(f"after must be a job's id, not {shown(after)}", "after")
        order, start = ("< ? ORDER BY id DESC", "~") if newest_first else ("> ? ORDER BY id", "")
        condition, start = f"owner = ? AND id {order} LIMIT ?", after or start
        if not (search := searchable(search)):
            return self._jobs(condition, owner, start, limit)
        matches = (
            "instr(searchable(coalesce(title, '') || ' ' || filename), ?)"
            " OR EXISTS (SELECT 1 FROM texts WHERE job = number AND instr(text, ?))"
        )
        query = f"SELECT {matches}, {_COLUMNS} FROM jobs WHERE {condition}"
        found: list[Job] = []
        while len(found) < limit and (rows := self._rows(query, search, search, owner, start, _SEARCH_SLICE)):
            found += [Job(*row) for is_match, *row in rows if is_match]
            start = Job(*rows[-1][1:]).id
        return found[:limit]

    def result(self, job: Job) -> Result | None:
        rows = self._rows(
            "SELECT transcript, edition, revision FROM jobs JOIN results ON results.job = number"
            " LEFT JOIN editions ON editions.job = number WHERE number = ?",
            job.number,
        )
        return Result(*rows[0]) if rows else None

    def save_edition(self, job: Job, earlier: Result, edition: bytes, text: str) -> bool:
        """Return False if another edit has come since `earlier`. Work on a job starts its retention anew."""
        growth = len(edition) - len(earlier.edition or b"")
        with self._transaction() as db:
            query = (
                "UPDATE jobs SET revision = revision + 1, bytes = bytes + ?, expires_at = ? + retention"
                " WHERE number = ? AND revision = ?"
            )
            if not db.execute(query, (growth, time.time(), job.number, earlier.revision)).rowcount:
                return False
            db.execute("INSERT OR REPLACE INTO editions VALUES (?, ?)", (job.number, edition))
            db.execute("UPDATE texts SET text = ? WHERE job = ?", (searchable(text), job.number))
            return True

    def set_title(self, job: Job, title: str | None) -> None:
        with self._transaction() as db:
            query = "UPDATE jobs SET title = ? WHERE number = ? AND status != 'cancelled'"
            db.execute(query, (title, job.number))

    def delete(self, job: Job) -> None:
        """Remove a job's audio and text. One that had not finished stays in the list, as cancelled."""
        now = time.time()
        with self._transaction() as db:
            db.execute(f"DELETE FROM jobs WHERE number = ? AND NOT {UNFINISHED}", (job.number,))
            db.execute(
                "UPDATE jobs SET status = 'cancelled', filename = '', title = NULL, bytes = 0,"
                " finished_at = ?, expires_at = ? WHERE number = ?",
                (now, now + _CANCELLED_SECONDS, job.number),
            )
            _drop_work(db, job)
        with _storing():
            self.audio_path(job).unlink(missing_ok=True)

    # For the runner

    def audio_path(self, job: Job) -> Path:
        return self._audio / job.id

    def first_jobs(self, models: Iterable[str], skipped: Collection[int]) -> list[Job]:
        """The most urgent unfinished job of each key for each model."""
        condition = (
            f"{UNFINISHED} AND model = ? AND owner >= ? AND number NOT IN (SELECT value FROM json_each(?))"
            " ORDER BY owner, priority, number LIMIT 1"
        )
        firsts: list[Job] = []
        for model in models:
            owner = ""
            while found := self._jobs(condition, model, owner, json.dumps([*skipped])):
                firsts += found
                owner = f"{found[0].owner} "  # the least text after it
        return firsts

    def claim(self, job: Job) -> BinaryIO | None:
        """Take the job, unless another server has it. It is ours until the returned file is closed."""
        with ExitStack() as stack:
            try:
                lock = stack.enter_context(open(self.audio_path(job), "rb"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            except FileNotFoundError:
                if self.is_unfinished(job.number):
                    error = StapesError("the job's audio is missing from the data folder")
                    self.fail(job, error_body(error)["error"])
                return None
            if not self.set_status(job, "running"):  # Another server has finished it meanwhile.
                return None
            stack.pop_all()
            return lock

    def set_status(self, job: Job, status: Status) -> bool:
        """Return False if the job has ended."""
        with self._transaction() as db:
            query = f"UPDATE jobs SET status = ?, estimated_end = NULL WHERE number = ? AND {UNFINISHED}"
            return db.execute(query, (status, job.number)).rowcount > 0

    def is_unfinished(self, number: int) -> bool:
        return bool(self._rows(f"SELECT 1 FROM jobs WHERE number = ? AND {UNFINISHED}", number))

    def form(self, job: Job) -> dict[str, Any] | None:
        rows = self._rows("SELECT fields FROM forms WHERE job = ?", job.number)
        return json.loads(rows[0][0]) if rows else None

    def windows(self, job: Job) -> list[tuple[int, bytes]]:
        """Each finished window with its channel, in order."""
        query = "SELECT channel, window FROM windows WHERE job = ? ORDER BY channel, position"
        return self._rows(query, job.number)

    def save_window(self, job: Job, channel: int, position: int, window: bytes) -> None:
        with self._transaction() as db:
            if db.execute(f"SELECT 1 FROM jobs WHERE number = ? AND {UNFINISHED}", (job.number,)).fetchone():
                place = job.number, channel, position
                db.execute("DELETE FROM windows WHERE job = ? AND channel = ? AND position >= ?", place)
                db.execute("INSERT INTO windows VALUES (?, ?, ?, ?)", (*place, window))

    def set_audio_track(self, job: Job, audio_track: int) -> None:
        with self._transaction() as db:
            db.execute("UPDATE jobs SET audio_track = ? WHERE number = ?", (audio_track, job.number))

    def set_progress(self, job: Job, duration: float, progress: float, estimated_end: float | None) -> None:
        with self._transaction() as db:
            db.execute(
                "UPDATE jobs SET duration = ?, progress = max(progress, ?), estimated_end = ?"
                f" WHERE number = ? AND {UNFINISHED}",
                (duration, progress, estimated_end, job.number),
            )

    def complete(self, job: Job, transcript: Transcript, status: Status = "completed") -> None:
        stored = msgpack.encode(transcript)
        with self._transaction() as db:
            if _end(db, job, status, None):
                db.execute(
                    "UPDATE jobs SET progress = max(progress, ?), duration = ?, bytes = bytes + ?"
                    " WHERE number = ?",
                    (status == "completed", transcript.duration, len(stored), job.number),
                )
                db.execute("INSERT INTO results VALUES (?, ?)", (job.number, stored))
                db.execute("INSERT INTO texts VALUES (?, ?)", (job.number, searchable(transcript.text)))

    def fail(self, job: Job, error: Mapping[str, object]) -> None:
        with self._transaction() as db:
            _end(db, job, "failed", json.dumps(error))

    def remove_expired(self) -> None:
        for job in self._jobs("expires_at < ? LIMIT 100", time.time()):
            self.delete(job)

    def remove_strays(self) -> bool:
        """Remove the audio that a crash left without a job. Return False if uploads are in the way."""
        with _storing():
            names = set(os.listdir(self._audio))
            names -= {job_id for (job_id,) in self._rows("SELECT id FROM jobs WHERE status != 'cancelled'")}
            with suppress(BlockingIOError), _locked(self._audio, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for name in filter(_JOB_ID.fullmatch, names):
                    if not self._jobs("id = ? AND status != 'cancelled'", name):
                        (self._audio / name).unlink(missing_ok=True)
                return True
        return False


def _end(db: sqlite3.Connection, job: Job, status: Status, error: str | None) -> bool:
    """Return False if the job has ended already, as by a cancellation."""
    query = (
        "UPDATE jobs SET status = :status, error = :error, finished_at = :now, expires_at = :now + retention"
        f" WHERE number = :number AND {UNFINISHED}"
    )
    values = {"status": status, "error": error, "now": time.time(), "number": job.number}
    _drop_work(db, job)
    return db.execute(query, values).rowcount > 0


def _drop_work(db: sqlite3.Connection, job: Job) -> None:
    form_bytes = "coalesce((SELECT length(fields) FROM forms WHERE job = number), 0)"
    db.execute(f"UPDATE jobs SET bytes = max(bytes - {form_bytes}, 0) WHERE number = ?", (job.number,))
    db.execute("DELETE FROM forms WHERE job = ?", (job.number,))
    db.execute("DELETE FROM windows WHERE job = ?", (job.number,))


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UnavailableError(f"the jobs' data folder cannot be used: {reason}") from None
