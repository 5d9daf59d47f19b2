"""The rows of a batch job so far, kept beside its output so that it can be resumed."""

import fcntl
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from stapes.cluster.fingerprints import Fingerprint, fingerprint_of, has_other_length
from stapes.cluster.rows import (
    FORMAT_VERSION,
    DamagedLineError,
    Row,
    column_name,
    fingerprint_columns,
    make_row,
    manifest_columns,
    read_rows,
    to_json_line,
    upgrade_row,
    write_rows,
)
from stapes.cluster.tasks import Task
from stapes.errors import StapesError
from stapes.utils.files import FileState, check_writable, replacing

log = logging.getLogger(__name__)

# Recordings often lie on a network, where a single reader would mostly wait.
_HASHING_THREADS = 8


@dataclass(eq=False, slots=True)
class _Entry:
    """Where a stored row lies, and what decides whether it still counts."""

    file: IO[bytes]
    offset: int
    settings: str
    job_settings: str | None
    failed: bool
    fingerprint: Fingerprint | None
    stored_at: float
    duration: float | None

    def read(self) -> Row:
        self.file.seek(self.offset)
        return upgrade_row(json.loads(self.file.readline()))

    def is_outdated(self, path: str) -> bool:
        """Whether the recording has other content now. If not, the row takes its present fingerprint."""
        if (now := fingerprint_of(path, self.fingerprint)) is None:
            return False
        if self.fingerprint is not None:
            if self.fingerprint.sha256 != now.sha256:
                return True
        elif os.path.getmtime(path) > self.stored_at:
            # Format 1 has no checksum, and a copy is newer too. Only the length can prove a change.
            if self.duration is not None and has_other_length(path, self.duration):
                return True
            log.warning("%s is newer than its row, which has no checksum; delete the row to redo it", path)
        self.fingerprint = now
        return False


class BatchCheckpoint:
    """An index of the rows in a job's output and in its progress file.

    Only the command's own process writes, and a task's last row counts, so a task that Ray ran twice still
    gives one row.

    New rows go to `progress`. The output's rows are only copied to `scratch`, so that what the user corrects
    or deletes in the output stays so.
    """

    def __init__(self, output: Path, progress: IO[bytes], scratch: IO[bytes]) -> None:
        self._output, self._progress, self._scratch = output, progress, scratch
        self._output_state: FileState | None = None
        # By recording, then by settings and id.
        self._entries: dict[str | None, dict[tuple[str, str | None], _Entry]] = {}
        stored_at = os.fstat(progress.fileno()).st_mtime
        progress.seek(0)
        offset = 0
        for line in progress:
            with suppress(ValueError):  # It was cut off, and its recording is done again.
                if line.endswith(b"\n"):
                    self._index(
                        _validate_row(json.loads(line), Path(progress.name)), progress, offset, stored_at
                    )
            offset += len(line)
        if offset and not line.endswith(b"\n"):
            progress.truncate(offset - len(line))

    def load_output(self) -> None:
        """Index the rows of the output file, if it has changed since it was last read."""
        if not self._output.exists() or (state := FileState.of(self._output)) == self._output_state:
            return
        self._output_state = state
        try:
            for stored in read_rows(self._output):
                row = _validate_row(stored, self._output)
                if row["settings"] is None:  # A bad line of a manifest, which each run finds anew.
                    continue
                known = self._entries.get(row["audio"], {}).get((row["settings"], row["id"]))
                if known is None or known.file is self._scratch:
                    if known is not None and known.fingerprint and not row["audio_sha256"]:
                        row |= fingerprint_columns(known.fingerprint)
                    self._append(row, self._scratch, state.modified / 1e9)
        except DamagedLineError as error:
            raise StapesError(f"{self._output}, {error}; mend or delete it, or give another output") from None
        except ValueError:
            raise _foreign_file_error(self._output) from None

    def close(self) -> None:
        if not self._progress.seek(0, os.SEEK_END):
            os.unlink(self._progress.name)

    def accept_format_1(self, task: Task) -> Task:
        """Clear the error of a line that already has a row in format 1.

        Format 1 ignored most columns, so a finished line may have one that is not a valid option now.
        """
        entry = self._entries.get(task.name, {}).get((task.format_1_settings or "", task.id))
        if not task.error or entry is None or entry.failed or entry.job_settings is not None:
            return task
        log.warning(
            "%s keeps its row, which was made without the line's options: %s", task.location, task.error
        )
        return replace(task, error=None, settings=task.format_1_settings)

    def missing(self, tasks: list[Task]) -> list[Task]:
        """The tasks to run: those without a row, those that failed, and those whose line or file changed."""
        valid = [task for task in tasks if not task.error]
        self._check_same_job(valid)
        if changed := self._changed(valid):
            log.info("%d recordings have changed since their rows were made", len(changed))
        wanted = {
            (task.name, task.settings, task.id): task
            for task in valid
            if (entry := self._entry_of(task)) is None or entry.failed or entry in changed
        }
        return list(wanted.values())

    def outdated(self, tasks: list[Task]) -> list[Task]:
        """The tasks whose recording has changed since their row was made."""
        changed = self._changed(tasks)
        return [task for task in tasks if self._entry_of(task) in changed]

    def count_done(self, tasks: list[Task]) -> int:
        """Count the tasks that have a transcript, without checking their recordings."""
        return sum(entry is not None and not entry.failed for entry in map(self._entry_of, tasks))

    def add(self, rows: list[Row]) -> None:
        """Append rows to the progress file, and make them durable."""
        for row in rows:
            self._append(row, self._progress, 0)
        self._progress.flush()
        os.fsync(self._progress.fileno())

    def publish(self, tasks: list[Task]) -> None:
        """Replace the output with the rows of `tasks`, in order, and then those no longer listed."""
        self.load_output()  # It may have been corrected during the run.
        with replacing(self._output) as file:
            write_rows(lambda: self._rows(tasks), file, self._output.suffix)
        self._progress.truncate(0)

    def _entry_of(self, task: Task) -> _Entry | None:
        """A task's stored row. A line of which only the id has changed keeps its text."""
        if task.settings is None:
            return None
        entries = self._entries.get(task.name, {})
        alike = (entry for entry in entries.values() if entry.settings == task.settings and not entry.failed)
        return entries.get((task.settings, task.id)) or next(alike, None)

    def _check_same_job(self, tasks: list[Task]) -> None:
        """Refuse to resume with other flags, which would redo everything and are more often a mistake."""
        done = [
            (task, [entry for entry in self._entries.get(task.name, {}).values() if not entry.failed])
            for task in tasks
        ]
        # Format 1 does not record the flags. They are taken to be the same if any row fits its line.
        same_flags = {task.job_settings for task in tasks}
        if any(
            entry.settings in (task.format_1_settings, task.job_settings)
            for task, entries in done
            for entry in entries
        ):
            same_flags.add(None)
        for task, entries in done:
            fits = (entry.job_settings in same_flags or entry.settings == task.settings for entry in entries)
            if entries and not any(fits):
                raise StapesError(
                    f"{task.name} was done with another model or other options; give the same ones, or "
                    f"another output, or delete {self._output} and {self._progress.name}"
                )

    def _changed(self, tasks: list[Task]) -> set[_Entry]:
        """The rows whose recording now has other content. One that is gone or unreadable keeps its row."""
        paths = {
            entry: task.path
            for task in tasks
            if task.path and (entry := self._entry_of(task)) and not entry.failed
        }
        pool = ThreadPoolExecutor(_HASHING_THREADS)
        try:
            results = pool.map(_Entry.is_outdated, paths.keys(), paths.values())
            return {entry for entry, is_outdated in zip(paths, results, strict=True) if is_outdated}
        finally:
            pool.shutdown(cancel_futures=True)

    def _rows(self, tasks: list[Task]) -> Iterator[Row]:
        # The manifest's columns take its present values. Other columns may have been added by the user.
        in_manifest = {column_name(key) for task in tasks for key in task.columns}
        used: set[_Entry] = set()
        renewed: set[str | None] = set()  # recordings that have a new transcript
        unfinished = {task.name for task in tasks if not self.count_done([task])}
        for task in tasks:
            if (entry := self._entry_of(task)) is None:
                yield make_row(task, task.error or "it was not done")
                continue
            used.add(entry)
            if entry.file is self._progress and not entry.failed:
                renewed.add(task.name)
            row = {name: value for name, value in entry.read().items() if name not in in_manifest}
            row |= fingerprint_columns(entry.fingerprint) | {"job_settings": task.job_settings}
            yield row | manifest_columns(task)
        listed = {task.name for task in tasks}
        for name, entries in self._entries.items():
            for entry in entries.values():
                if entry.failed:  # An error is dropped once its line is listed again, or its file is gone.
                    is_kept = name not in listed and os.path.exists(name or "")
                else:  # A text is dropped only once a new one has taken its place.
                    is_kept = name not in renewed or name in unfinished
                if entry not in used and is_kept:
                    yield entry.read()

    def _append(self, row: Row, file: IO[bytes], stored_at: float) -> None:
        self._index(row, file, file.seek(0, os.SEEK_END), stored_at)
        file.write(to_json_line(row))

    def _index(self, row: Row, file: IO[bytes], offset: int, stored_at: float) -> None:
        fingerprint = Fingerprint(row["audio_sha256"], row["audio_stat"]) if row["audio_sha256"] else None
        self._entries.setdefault(row["audio"], {})[row["settings"], row["id"]] = _Entry(
            file,
            offset,
            row["settings"],
            row["job_settings"],
            row["error"] is not None,
            fingerprint,
            stored_at,
            row["duration"],
        )


@contextmanager
def open_checkpoint(output: Path) -> Iterator[BatchCheckpoint]:
    """Lock and read a job's progress file and output. Only one job may write an output at a time."""
    path = output.with_name(f"{output.name}.progress")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        check_writable(output)
        with path.open("a+b") as progress, tempfile.TemporaryFile(dir=output.parent) as scratch:
            try:
                fcntl.flock(progress, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StapesError(f"another job is writing {output}") from None
            with closing(BatchCheckpoint(output, progress, scratch)) as checkpoint:
                checkpoint.load_output()
                yield checkpoint
    except OSError as error:
        raise StapesError(f"{error.filename or path} cannot be used: {error.strerror or error}") from None


def _validate_row(row: object, path: Path) -> Row:
    if not (isinstance(row, dict) and {"audio", "error", "settings", "format_version"} <= row.keys()):
        raise _foreign_file_error(path)
    if row["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise StapesError(f"{path} was written by a later Stapes, in format {row['format_version']!r}")
    return upgrade_row(row)


def _foreign_file_error(path: Path) -> StapesError:
    return StapesError(f"{path} exists and is not the work of stapes batch; give another output")
