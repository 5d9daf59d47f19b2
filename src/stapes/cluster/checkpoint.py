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
    as_line,
    column_name,
    fingerprint_columns,
    manifest_columns,
    read_rows,
    row_of,
    upgraded,
    write_rows,
)
from stapes.cluster.tasks import Task
from stapes.errors import StapesError
from stapes.utils.files import FileState, check_writable, replacing

log = logging.getLogger(__name__)

# Recordings often lie on a network, where one reader would mostly wait.
_READERS = 8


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
        return upgraded(json.loads(self.file.readline()))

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
    """Only the command's own process writes, and a task's last row counts. So a task that Ray ran twice
    still gives one row.

    New rows go to `progress`. The output's rows are only copied to `scratch`, so that what the user corrects
    or deletes in the output stays so.
    """

    def __init__(self, output: Path, progress: IO[bytes], scratch: IO[bytes]) -> None:
        self._output, self._progress, self._scratch = output, progress, scratch
        self._output_state: FileState | None = None
        # By recording, then by settings and id.
        self._entries: dict[str | None, dict[tuple[str, str | None], _Entry]] = {}
        stored_at = os.fstat(progress.fileno()).st_mtime
        progress.seek(offset := 0)
        for line in progress:
            with suppress(ValueError):  # It was cut off, and its recording is done again.
                if line.endswith(b"\n"):
                    self._note(_checked(json.loads(line), Path(progress.name)), progress, offset, stored_at)
            offset += len(line)
        if offset and not line.endswith(b"\n"):
            progress.truncate(offset - len(line))

    def take_in_output(self) -> None:
        if not self._output.exists() or (state := FileState.of(self._output)) == self._output_state:
            return
        self._output_state = state
        try:
            for stored in read_rows(self._output):
                row = _checked(stored, self._output)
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
            raise _foreign(self._output) from None

    def close(self) -> None:
        if not self._progress.seek(0, os.SEEK_END):
            os.unlink(self._progress.name)

    def accept_format_1(self, task: Task) -> Task:
        """A line that is done in format 1 stays done, even if a column that was ignored then is no option."""
        entry = self._entries.get(task.name, {}).get((task.format_1_settings or "", task.id))
        if not task.fault or entry is None or entry.failed or entry.job_settings is not None:
            return task
        log.warning("%s keeps its row, which was made without the line's options: %s", task.place, task.fault)
        return replace(task, fault=None, settings=task.format_1_settings)

    def missing(self, tasks: list[Task]) -> list[Task]:
        """Those without a row, with an error that may have passed, or whose line or recording has changed."""
        sound = [task for task in tasks if not task.fault]
        self._check_same_job(sound)
        if changed := self._changed(sound):
            log.info("%d recordings have changed since their rows were made", len(changed))
        wanted = {
            (task.name, task.settings, task.id): task
            for task in sound
            if (entry := self._entry_of(task)) is None or entry.failed or entry in changed
        }
        return list(wanted.values())

    def outdated(self, tasks: list[Task]) -> list[Task]:
        """Those whose recording has changed since their row was made."""
        changed = self._changed(tasks)
        return [task for task in tasks if self._entry_of(task) in changed]

    def count_done(self, tasks: list[Task]) -> int:
        """Without a look at the recordings."""
        return sum(entry is not None and not entry.failed for entry in map(self._entry_of, tasks))

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            self._append(row, self._progress, 0)
        self._progress.flush()
        os.fsync(self._progress.fileno())

    def publish(self, tasks: list[Task]) -> None:
        """In the order of `tasks`, and then the rows of recordings that are no longer listed."""
        self.take_in_output()  # It may have been corrected during the run.
        with replacing(self._output) as file:
            write_rows(lambda: self._rows(tasks), file, self._output.suffix)
        self._progress.truncate(0)

    def _entry_of(self, task: Task) -> _Entry | None:
        """A line that has only got another id keeps its text."""
        if task.settings is None:
            return None
        entries = self._entries.get(task.name, {})
        alike = (entry for entry in entries.values() if entry.settings == task.settings and not entry.failed)
        return entries.get((task.settings, task.id)) or next(alike, None)

    def _check_same_job(self, tasks: list[Task]) -> None:
        """A changed line is done again. Changed flags would redo everything, and are more often a slip."""
        done = [
            (task, [entry for entry in self._entries.get(task.name, {}).values() if not entry.failed])
            for task in tasks
        ]
        # Format 1 does not record the flags. They are taken to be the same if any row fits its line.
        same_flags = {task.job_settings for task in tasks}
        if any(e.settings in (task.format_1_settings, task.job_settings) for task, own in done for e in own):
            same_flags.add(None)
        for task, own in done:
            if own and not any(e.job_settings in same_flags or e.settings == task.settings for e in own):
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
        pool = ThreadPoolExecutor(_READERS)
        try:
            answers = pool.map(_Entry.is_outdated, paths.keys(), paths.values())
            return {entry for entry, is_outdated in zip(paths, answers, strict=True) if is_outdated}
        finally:
            pool.shutdown(cancel_futures=True)

    def _rows(self, tasks: list[Task]) -> Iterator[Row]:
        # Where the manifest has a column, its present values count. Others may be the user's own.
        in_manifest = {column_name(key) for task in tasks for key in task.columns}
        used, renewed = set(), set()
        unfinished = {task.name for task in tasks if not self.count_done([task])}
        for task in tasks:
            if (entry := self._entry_of(task)) is None:
                yield row_of(task, task.fault or "it was not done")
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
                # A text goes only once a new one has taken its place. An error goes with its line or file.
                is_kept = name not in renewed or name in unfinished
                if entry.failed:
                    is_kept = name not in listed and os.path.exists(name or "")
                if entry not in used and is_kept:
                    yield entry.read()

    def _append(self, row: Row, file: IO[bytes], stored_at: float) -> None:
        self._note(row, file, file.seek(0, os.SEEK_END), stored_at)
        file.write(as_line(row))

    def _note(self, row: Row, file: IO[bytes], offset: int, stored_at: float) -> None:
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
                checkpoint.take_in_output()
                yield checkpoint
    except OSError as error:
        raise StapesError(f"{error.filename or path} cannot be used: {error.strerror or error}") from None


def _checked(row: object, path: Path) -> Row:
    if not (isinstance(row, dict) and {"audio", "error", "settings", "format_version"} <= row.keys()):
        raise _foreign(path)
    if row["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise StapesError(f"{path} was written by a later Stapes, in format {row['format_version']!r}")
    return upgraded(row)


def _foreign(path: Path) -> StapesError:
    return StapesError(f"{path} exists and is not the work of stapes batch; give another output")
