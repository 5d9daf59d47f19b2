"""The rows of a batch job so far, kept beside its output so that it can be resumed."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from stapes.cluster.rows import FORMAT_VERSION, Row, as_line, read_rows, write_rows
from stapes.cluster.tasks import Task
from stapes.errors import StapesError
from stapes.files import replacing


class _Entry(NamedTuple):
    offset: int
    settings: str
    failed: bool


class Ledger:
    """Only the command's own process writes, and a recording's last row counts. So a task that Ray ran
    twice still gives one row."""

    def __init__(self, output: Path, file: IO[bytes]) -> None:
        self._output, self._file = output, file
        self._entries: dict[str, _Entry] = {}
        file.seek(offset := 0)
        for line in file:
            with suppress(ValueError):  # It was cut off, and its recording is done again.
                if line.endswith(b"\n"):
                    self._note(_checked(json.loads(line), Path(file.name)), offset)
            offset += len(line)
        if offset and not line.endswith(b"\n"):
            file.truncate(offset - len(line))
        self._own_bytes = file.seek(0, os.SEEK_END)

    def take_in_output(self) -> None:
        try:
            for row in read_rows(self._output) if self._output.exists() else ():
                if _checked(row, self._output)["audio"] not in self._entries:
                    self._append(row)
        except ValueError:
            raise _foreign(self._output) from None

    def close(self) -> None:
        """Rows that were only copied must not outlive an output that is then deleted."""
        if not self._file.truncate(self._own_bytes):
            os.unlink(self._file.name)

    def missing(self, tasks: list[Task]) -> list[Task]:
        """Those without a row, or with an error that may have passed."""
        known = [(task, self._entries.get(task.name)) for task in tasks]
        for task, entry in known:
            if entry and not entry.failed and entry.settings != task.settings:
                raise StapesError(
                    f"{task.name} was done with another model or other options; give the same ones, or "
                    f"delete {self._output} and {self._file.name}"
                )
        return [task for task, entry in known if entry is None or entry.failed]

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            self._append(row)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._own_bytes = self._file.tell()

    def publish(self, tasks: list[Task]) -> None:
        """In the order of `tasks`, and then the rows of recordings that are no longer listed."""
        names = dict.fromkeys([*(task.name for task in tasks), *self._entries])
        with replacing(self._output) as file:
            write_rows(map(self._row, names), file, self._output.suffix)
        self._own_bytes = 0

    def _append(self, row: Row) -> None:
        self._note(row, self._file.seek(0, os.SEEK_END))
        self._file.write(as_line(row))

    def _note(self, row: Row, offset: int) -> None:
        self._entries[row["audio"]] = _Entry(offset, row["settings"], row["error"] is not None)

    def _row(self, name: str) -> Row:
        self._file.seek(self._entries[name].offset)
        row: Row = json.loads(self._file.readline())
        return row


@contextmanager
def open_ledger(output: Path) -> Iterator[Ledger]:
    path = output.with_name(f"{output.name}.progress")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StapesError(f"another job is writing {output}") from None
            with closing(Ledger(output, file)) as ledger:
                ledger.take_in_output()
                yield ledger
    except OSError as error:
        raise StapesError(f"{error.filename or path} cannot be used: {error.strerror or error}") from None


def _checked(row: object, path: Path) -> Row:
    if not (isinstance(row, dict) and {"audio", "error", "settings", "format_version"} <= row.keys()):
        raise _foreign(path)
    if row["format_version"] != FORMAT_VERSION:
        raise StapesError(f"{path} was written by a later Stapes, in format {row['format_version']!r}")
    return row


def _foreign(path: Path) -> StapesError:
    return StapesError(f"{path} exists and is not the work of stapes batch; give another output")
