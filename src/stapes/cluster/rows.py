"""A batch job's output: one row for each recording, as JSON Lines or Parquet."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from stapes.cluster.fingerprints import Fingerprint
from stapes.cluster.tasks import Task
from stapes.speech.formats import warnings_for
from stapes.speech.transcript import Transcript

Row = dict[str, Any]

FORMAT_VERSION = 2
SUFFIXES = (".jsonl", ".parquet")
# Rows that are held in memory at a time while Parquet is read or written.
_PARQUET_ROW_GROUP = 2000
_SEGMENT_FIELDS = ("start", "end", "text", "language", "speaker", "speaker_name", "channel")
_WORD_FIELDS = ("start", "end", "probability")
_COLUMNS = (
    *("audio", "id", "text", "language", "duration", "error", "warnings", "segments"),
    *("settings", "job_settings", "audio_sha256", "audio_stat", "format_version"),
)
# Goes before the name of a manifest's column that clashes with one of ours.
_MANIFEST_PREFIX = "manifest_"


def make_row(task: Task, result: Transcript | str, fingerprint: Fingerprint | None = None) -> Row:
    """The row for a task. A string as the `result` is an error message."""
    row: Row = dict.fromkeys(_COLUMNS)
    row |= {"audio": task.name, "warnings": [], "segments": [], "format_version": FORMAT_VERSION}
    row |= {"settings": task.settings, "job_settings": task.job_settings}
    row |= fingerprint_columns(fingerprint) | manifest_columns(task)
    if isinstance(result, str):
        return row | {"error": _escape_surrogates(f"{task.location}: {result}" if task.location else result)}
    for segment in result.segments:
        words = [{"word": w.word.strip(), **{n: getattr(w, n) for n in _WORD_FIELDS}} for w in segment.words]
        fields = {name: getattr(segment, name) for name in _SEGMENT_FIELDS}
        row["segments"].append(fields | {"words": words if task.word_times else None})
    summary = {name: getattr(result, name) for name in ("text", "language", "duration")}
    return row | summary | {"warnings": warnings_for(result, "verbose_json")}


def fingerprint_columns(fingerprint: Fingerprint | None) -> Row:
    """The columns that identify a row's recording."""
    sha256, stat = fingerprint or (None, None)
    return {"audio_sha256": sha256, "audio_stat": stat}


def manifest_columns(task: Task) -> Row:
    """The columns that are copied from a task's line of the manifest."""
    return {"id": task.id} | {column_name(key): value for key, value in task.columns.items()}


def column_name(key: str) -> str:
    """The output's name for a manifest's column. Names that differ only in case clash, as in SQL."""
    bare = key.lower()
    while bare.startswith(_MANIFEST_PREFIX):  # An earlier output may serve as a manifest.
        bare = bare.removeprefix(_MANIFEST_PREFIX)
    return _escape_surrogates(_MANIFEST_PREFIX + key if bare in _COLUMNS else key)


def upgrade_row(row: Row) -> Row:
    """Bring a stored row to the current format.

    Format 1 lacks `job_settings`, `audio_sha256` and `audio_stat`. Its segments lack `language` and
    `speaker_name`.
    """
    segments = [{"language": None, "speaker_name": None} | segment for segment in row.get("segments") or []]
    return dict.fromkeys(_COLUMNS) | row | {"segments": segments, "format_version": FORMAT_VERSION}


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def to_json_line(row: Row) -> bytes:
    # Half a surrogate pair becomes its JSON escape. Other types come from columns added to a Parquet file.
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def write_rows(rows: Callable[[], Iterator[Row]], file: IO[bytes], suffix: str) -> None:
    """Write in the format that `suffix` names.

    For Parquet, `rows` is called twice, since the types of the manifest's columns must be known first.
    """
    if suffix.lower() == ".jsonl":
        file.writelines(map(to_json_line, rows()))
        return
    import pyarrow as pa
    from pyarrow import parquet

    span, text = [("start", pa.float64()), ("end", pa.float64())], pa.string()
    words = pa.list_(pa.struct([("word", text), *span, ("probability", pa.float64())]))
    labels = [("language", text), ("speaker", pa.int32()), ("speaker_name", text), ("channel", pa.int32())]
    segment = pa.struct([*span, ("text", text), *labels, ("words", words)])
    known = dict.fromkeys(_COLUMNS, text) | {"duration": pa.float64(), "format_version": pa.int32()}
    known |= {"warnings": pa.list_(text), "segments": pa.list_(segment)}
    values: dict[str, list[Any]] = {}
    for row in rows():
        for name in row:
            if name not in known:
                values.setdefault(name, []).append(row[name])
    types = {name: _parquet_type(column) for name, column in values.items()}
    untyped = [name for name, kind in types.items() if kind is None]
    schema = pa.schema(known | types | dict.fromkeys(untyped, text))
    remaining = rows()
    with parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(remaining, _PARQUET_ROW_GROUP)):
            group = [row | {name: _as_text(row.get(name)) for name in untyped} for row in group]
            writer.write_table(pa.Table.from_pylist(group, schema))


def _parquet_type(values: list[Any]) -> Any:
    """The Arrow type that holds all the values unchanged, or None if there is none."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        column = pa.array(values)
        parquet.write_table(pa.table({"column": column}), pa.BufferOutputStream())
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return column.type if column.to_pylist() == values else None


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return _escape_surrogates(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


class DamagedLineError(ValueError):
    """A line of JSON Lines cannot be read, as after a slip in correcting it."""


def read_rows(path: Path) -> Iterator[Row]:
    """Read an earlier output. Raises ValueError for a file of another kind."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".jsonl":
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield json.loads(line)
                except ValueError:
                    raise DamagedLineError(f"line {number} is not JSON in UTF-8") from None
            return
        from pyarrow import parquet

        for batch in parquet.ParquetFile(file).iter_batches(_PARQUET_ROW_GROUP):
            yield from batch.to_pylist()
