"""Listing the recordings that a command line names: files, folders and standard input."""

import os
from dataclasses import dataclass
from pathlib import Path

from stapes.errors import StapesError

STANDARD_INPUT = "-"

# These only pick files out of folders. A file that is named directly is judged by its content.
_SUFFIXES = """
    3g2 3ga 3gp aac ac3 aif aifc aiff alac amr ape asf au avi awb bwf caf dss dts eac3 flac flv gsm m2ts m4a
    m4b m4r m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mxf oga ogg ogv opus qt ra rf64 rm snd sph spx ts
    tta voc vob w64 wav wave weba webm wma wmv wv
"""
_MEDIA = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())


@dataclass(frozen=True)
class Source:
    """One recording to transcribe."""

    path: str  # or STANDARD_INPUT
    name: Path  # relative to the folder that it was found in; outputs are named after it


@dataclass
class Listing:
    """The recordings that were found, and what was left out."""

    sources: list[Source]
    skipped: list[str]  # files in folders that do not look like recordings
    errors: list[str]  # a message for each folder that is unreadable or holds no recording

    def describe_skipped(self) -> str:
        first, *others = self.skipped
        more = f" and {len(others)} more" if others else ""
        return f"passed over {first}{more}, not being named like audio or video"


def is_named_like_media(name: str) -> bool:
    return Path(name).suffix.lower() in _MEDIA


def list_sources(arguments: list[str]) -> Listing:
    """Expand folders recursively, in sorted order and without hidden files."""
    if arguments.count(STANDARD_INPUT) > 1:
        raise StapesError("- stands for one recording piped to standard input")
    listing = Listing([], [], [])
    for argument in arguments:
        if argument == STANDARD_INPUT:
            listing.sources.append(Source(argument, Path("stdin")))
        elif os.path.isdir(argument):
            _add_folder(argument, listing)
        else:
            listing.sources.append(Source(argument, Path(Path(argument).name or "unnamed")))
    return listing


def _add_folder(root: str, listing: Listing) -> None:
    def note_error(error: OSError) -> None:
        listing.errors.append(f"{error.filename}: the folder cannot be read: {error.strerror}")

    count_before = len(listing.sources)
    visited: set[str] = set()
    for folder, subfolders, names in os.walk(root, onerror=note_error, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # Links can lead in a circle.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path = os.path.join(folder, name)
            if is_named_like_media(name):
                listing.sources.append(Source(path, Path(path).relative_to(root)))
            else:
                listing.skipped.append(path)
    if len(listing.sources) == count_before:
        listing.errors.append(f"{root}: the folder holds no audio or video files")
