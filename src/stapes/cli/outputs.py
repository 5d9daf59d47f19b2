"""Naming and writing a command's output files."""

import tempfile
from collections import Counter
from collections.abc import Collection
from itertools import product
from pathlib import Path

from stapes.audio.listing import Source
from stapes.errors import StapesError
from stapes.files import replacing


def suffixes(formats: list[str]) -> dict[str, str]:
    verbose = ".verbose.json" if "json" in formats else ".json"
    special = {"text": ".txt", "verbose_json": verbose, "diarized_json": ".diarized.json"}
    return {name: special.get(name, f".{name}") for name in formats}


def output_stems(sources: list[Source], folder: Path, suffixes: Collection[str]) -> list[Path]:
    """No two give the same file, even where the file system ignores case.

    A recording's own suffix is dropped unless that tells it from another, and then its folder is added.
    """
    choices = [
        (s.name.with_suffix(""), s.name, Path(Path(s.path).absolute().parent.name, s.name.with_suffix("")))
        for s in sources
    ]
    chosen = [0] * len(sources)
    for _ in range(2):
        counts = Counter(_key(names[level]) for names, level in zip(choices, chosen, strict=True))
        chosen = [
            level + (counts[_key(names[level])] > 1) for names, level in zip(choices, chosen, strict=True)
        ]
    stems = [names[level] for names, level in zip(choices, chosen, strict=True)]
    owners = {
        _key(parent): source for source, stem in zip(sources, stems, strict=True) for parent in stem.parents
    }
    for (source, stem), suffix in product(zip(sources, stems, strict=True), suffixes):
        owner = owners.setdefault(_key(stem) + suffix, source)
        if owner.path != source.path:
            raise StapesError(f"{owner.path} and {source.path} would share the output name {stem}{suffix}")
    return [folder / stem for stem in stems]


def _key(name: Path) -> str:
    return str(name).casefold()


def prepare_folder(folder: Path) -> None:
    """Fail before the work, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StapesError(f"{folder}: the output folder cannot be written to: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
