"""A batch job's output: one row for each recording, as JSON Lines or Parquet. docs/deployment.md has them."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from stapes.cluster.tasks import Task
from stapes.speech.formats import warnings_for
from stapes.speech.transcript import Transcript

Row = dict[str, Any]

FORMAT_VERSION = 1
SUFFIXES = (".jsonl", ".parquet")
_ROWS_PER_GROUP = 2000
_WORD_FIELDS = ("start", "end", "probability")


def row_of(task: Task, result: Transcript | str) -> Row:
    """A text stands for an error."""
    row: Row = {
        "audio": task.name,
        "id": task.id and _valid(task.id),
        **dict.fromkeys(["text", "language", "duration", "error"]),
    }
    row |= {"warnings": [], "segments": [], "settings": task.settings, "format_version": FORMAT_VERSION}
    if isinstance(result, str):
        return row | {"error": _valid(result)}
    for segment in result.segments:
        words = [{"word": w.word.strip(), **{n: getattr(w, n) for n in _WORD_FIELDS}} for w in segment.words]
        fields = {name: getattr(segment, name) for name in ("start", "end", "text", "speaker", "channel")}
        row["segments"].append(fields | {"words": words if task.word_times else None})
    described = {name: getattr(result, name) for name in ("text", "language", "duration")}
    return row | described | {"warnings": warnings_for(result, "verbose_json")}


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def as_line(row: Row) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


def write_rows(rows: Iterable[Row], file: IO[bytes], suffix: str) -> None:
    if suffix.lower() == ".jsonl":
        file.writelines(map(as_line, rows))
        return
    import pyarrow as pa
    from pyarrow import parquet

    span, text = [("start", pa.float64()), ("end", pa.float64())], pa.string()
    words = pa.list_(pa.struct([("word", text), *span, ("probability", pa.float64())]))
    segment = pa.struct(
        [*span, ("text", text), ("speaker", pa.int32()), ("channel", pa.int32()), ("words", words)]
    )
    schema = pa.schema(
        {"audio": text, "id": text, "text": text, "language": text, "duration": pa.float64(), "error": text}
        | {"warnings": pa.list_(text), "segments": pa.list_(segment), "settings": text}
        | {"format_version": pa.int32()}
    )
    remaining = iter(rows)
    with parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(remaining, _ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def read_rows(path: Path) -> Iterator[Row]:
    """Raises ValueError for a file of another kind."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".jsonl":
            yield from (json.loads(line) for line in file if line.strip())
            return
        from pyarrow import parquet

        for batch in parquet.ParquetFile(file).iter_batches(_ROWS_PER_GROUP):
            yield from batch.to_pylist()
