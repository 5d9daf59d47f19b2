"""Naming and writing the files of a command, without losing any that the user has."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Collection
from itertools import count, product
from pathlib import Path
from typing import Literal

from stapes.audio.listing import STANDARD_INPUT, Source
from stapes.errors import StapesError
from stapes.utils.files import check_writable, replacing

log = logging.getLogger(__name__)

IfExists = Literal["stop", "overwrite", "skip"]

# The formats that a file with each ending can hold, the usual one first.
_FORMATS_BY_ENDING = {
    ".txt": ["text"],
    ".srt": ["srt"],
    ".vtt": ["vtt"],
    ".tsv": ["tsv"],
    ".verbose.json": ["verbose_json"],
    ".diarized.json": ["diarized_json"],
    ".json": ["json", "verbose_json", "diarized_json"],
}
# Other programs write transcripts with these endings. Someone who gives one does not want a folder.
_OTHER_ENDINGS = (".ass", ".csv", ".docx", ".html", ".jsonl", ".lrc", ".md", ".pdf", ".sbv", ".ttml")


def names_a_file(output: str) -> bool:
    """Whether the value of -o is meant as a file, and not as a folder."""
    return output.lower().endswith((*_FORMATS_BY_ENDING, *_OTHER_ENDINGS)) and not os.path.isdir(output)


def format_of_file(name: str, asked: list[str] | None) -> str:
    """The format that the file's ending stands for, which those `asked` for must agree with."""
    fitting = next((each for ending, each in _FORMATS_BY_ENDING.items() if name.lower().endswith(ending)), [])
    if not fitting:
        raise StapesError(
            f"-o {name}: a file must end in .txt, .srt, .vtt, .tsv or .json; for a folder, add a /"
        )
    if not asked:
        return fitting[0]
    if len(set(asked)) > 1:
        raise StapesError(f"-o {name} is one file, and several formats need a folder")
    if asked[0] not in fitting:
        raise StapesError(f"-o {name} does not fit --format {asked[0]}; change one, or leave out --format")
    return asked[0]


def paths_in_folder(sources: list[Source], folder: Path, formats: list[str]) -> list[dict[str, Path]]:
    """For each recording, the file of each format."""
    verbose = ".verbose.json" if "json" in formats else ".json"
    special = {"text": ".txt", "verbose_json": verbose, "diarized_json": ".diarized.json"}
    suffixes = {name: special.get(name, f".{name}") for name in formats}
    return [
        {name: Path(f"{stem}{suffix}") for name, suffix in suffixes.items()}
        for stem in output_stems(sources, folder, suffixes.values())
    ]


def output_stems(sources: list[Source], folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Name each recording's output files, without their suffixes.

    No two recordings get the same file, even where the file system ignores case. A recording's own suffix
    is dropped. If two names then clash they keep it, and if they still clash they get their folder instead.
    """
    stems = [source.name.with_suffix("") for source in sources]
    fallbacks = [
        [source.name, Path(Path(source.path).absolute().parent.name, stem)]
        for source, stem in zip(sources, stems, strict=True)
    ]
    for _ in range(2):  # once for each fallback
        counts = Counter(map(_ignoring_case, stems))
        stems = [
            names.pop(0) if counts[_ignoring_case(stem)] > 1 else stem
            for stem, names in zip(stems, fallbacks, strict=True)
        ]
    owners = {
        _ignoring_case(parent): source
        for source, stem in zip(sources, stems, strict=True)
        for parent in stem.parents
    }
    for (source, stem), suffix in product(zip(sources, stems, strict=True), suffixes):
        owner = owners.setdefault(_ignoring_case(stem) + suffix, source)
        if owner.path != source.path:
            raise StapesError(f"{owner.path} and {source.path} would share the output name {stem}{suffix}")
    return [folder / stem for stem in stems]


def _ignoring_case(name: Path) -> str:
    return str(name).casefold()


class _ChangedError(Exception):
    """Someone else has written the file since the command began."""


class OutputFiles:
    """The files that a run is to write. Whatever would stop a write is refused here, before the work."""

    def __init__(self, paths: list[Path], recordings: list[Source], if_exists: IfExists) -> None:
        self._if_exists = if_exists
        self._planned = set(paths)
        self._states = {path: _state_of(path) for path in paths}
        existing = [path for path in self._states if os.path.lexists(path)]
        if if_exists == "skip":
            for path in existing:
                del self._states[path]
            existing = []
        _check_not_recordings(existing, recordings)
        if existing and if_exists == "stop":
            names = "".join(f"\n  {path}" for path in existing)
            raise StapesError(
                f"nothing was done, because these files exist already:{names}\n"
                "Give --skip-existing to keep them, or --overwrite to replace them"
            )
        self._check_distinct()
        for path in existing:
            check_writable(path)
        for folder in dict.fromkeys(path.parent for path in self._states if not os.path.lexists(path)):
            _check_folder(folder)

    def is_wanted(self, path: Path) -> bool:
        return path in self._states

    def write(self, path: Path, text: str) -> None:
        """Write one file, unless someone else has made or changed it during the run.

        Such a file is kept. With --skip-existing that is all. Otherwise the text is saved beside it, so that
        the work is not lost, and this raises.
        """

        def check_unchanged() -> None:
            if _state_of(path) not in (None, self._states[path]):
                raise _ChangedError

        try:
            with replacing(path, last_check=check_unchanged) as file:
                file.write(text.encode())
            self._states[path] = _state_of(path)  # Its recording may be named twice.
        except _ChangedError:
            if self._if_exists == "skip":
                log.info("Keeping %s, which has appeared during the run", path)
                return
            names = (path.with_name(f"{path.stem}.new{number}{path.suffix}") for number in count(1))
            beside = next(name for name in names if name not in self._planned and not os.path.lexists(name))
            with replacing(beside) as file:
                file.write(text.encode())
            raise StapesError(
                f"{path} was written by someone else during the run, and is kept; the new text is in {beside}"
            ) from None

    def _check_distinct(self) -> None:
        owners: dict[str, Path] = {}
        for path in self._states:
            if (owner := owners.setdefault(os.path.realpath(path), path)) != path:
                raise StapesError(f"{owner} and {path} lead to one file, which cannot hold both")


def _state_of(path: Path) -> tuple[int, int, int] | None:
    """What shows that a file has changed. It leaves out ctime, which a backup or an indexer may set."""
    try:
        state = path.stat()
    except OSError:
        return None
    return state.st_ino, state.st_size, state.st_mtime_ns


def _check_not_recordings(existing: list[Path], recordings: list[Source]) -> None:
    outputs = {_identity(path): path for path in existing}
    outputs.pop(None, None)
    if not outputs:
        return
    for source in recordings:
        if path := outputs.get(_identity(0 if source.path == STANDARD_INPUT else source.path)):
            raise StapesError(f"the output {path} is the recording {source.path} itself; give another output")


def _identity(file: Path | str | int) -> tuple[int, int] | None:
    try:
        state = os.stat(file)
    except OSError:
        return None
    return state.st_dev, state.st_ino


def _check_folder(folder: Path) -> None:
    """Check that a folder can be made and written to. It is made only once a file goes into it."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise StapesError(f"{folder}: the output folder cannot be written to: {error.strerror}") from None
