"""Choosing the samples of a run from a hub data set, a manifest or a folder."""

import hashlib
import logging
import math
import os
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stapes.audio.listing import list_sources
from stapes.audio.manifest import TEXT_KEYS, Clip, load_manifest
from stapes.bench.samples import Sample
from stapes.errors import StapesError, missing_extra
from stapes.utils.files import require_path
from stapes.utils.languages import language_code

log = logging.getLogger(__name__)

KINDS = ("hf", "custom_audio", "folder")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Which clips to send, and in what order."""

    kind: str | None
    path: str
    subset: str | None = None
    split: str | None = None
    streaming: bool = True
    shuffle: bool = True
    oversample: bool = True
    seed: int = 0
    count: int = 1000  # 0 for all
    min_seconds: float = 0
    max_seconds: float = math.inf
    language: str | None = None
    as_wav: bool = True

    @property
    def source(self) -> str:
        """One of KINDS: the given `kind`, or else the one that the path suggests."""
        if self.kind:
            return self.kind
        if self.subset or self.split or not (os.path.exists(self.path) or self.path.endswith(".jsonl")):
            return "hf"
        return "folder" if os.path.isdir(self.path) else "custom_audio"


def select_samples(options: DatasetOptions) -> list[Sample]:
    """Load the clips that fit the options, and repeat some if there are too few."""
    samples: list[Sample] = []
    num_filtered = 0
    for clip in _clips(options):
        if options.language and options.language != "auto":
            clip = replace(clip, language=language_code(options.language))
        sample = Sample.from_clip(clip, as_wav=options.as_wav)
        if not options.min_seconds <= sample.seconds <= options.max_seconds:
            num_filtered += 1
            continue
        for warning in sample.warnings:
            log.warning("%s: %s", clip.audio, warning)
        samples.append(sample)
        if len(samples) == options.count:
            break
    if num_filtered:
        log.info("%d clips were left out for their length", num_filtered)
    if not samples:
        which = "clips of the wanted length" if num_filtered else "clips"
        raise StapesError(f"{options.path} has no {which}")
    if (missing := options.count - len(samples)) > 0 and options.oversample:
        log.info("%d requests repeat the %d clips, which a server's cache may notice", missing, len(samples))
        samples += random.Random(options.seed).choices(samples, k=missing)
    return samples


def _clips(options: DatasetOptions) -> Iterable[Clip]:
    if options.source == "hf":
        return _hub_clips(options)
    if options.subset or options.split:
        raise StapesError("--hf-subset and --hf-split need --dataset-name hf")
    clips = load_manifest(options.path) if options.source == "custom_audio" else _folder_clips(options.path)
    if options.shuffle:
        random.Random(options.seed).shuffle(clips)
    return clips


def _folder_clips(folder: str) -> list[Clip]:
    """List a folder's recordings. The reference text of a.wav is in a.txt."""
    if not os.path.isdir(folder):
        raise StapesError(f"{folder} is not a folder")
    listing = list_sources([folder])
    if listing.errors:
        raise StapesError(listing.errors[0])
    clips = []
    for source in listing.sources:
        reference = Path(source.path).with_suffix(".txt")
        try:
            text = reference.read_text(encoding="utf-8-sig") if reference.exists() else None
        except (OSError, UnicodeDecodeError):
            raise StapesError(f"{reference} cannot be read as UTF-8 text") from None
        clips.append(Clip(Path(source.path), text))
    return clips


def _hub_clips(options: DatasetOptions) -> Iterator[Clip]:
    if not _HUB_NAME.fullmatch(options.path):
        require_path(options.path)
    try:
        import datasets
    except ImportError:
        raise missing_extra("--dataset-name hf", "bench") from None
    try:
        rows = datasets.load_dataset(
            options.path,
            name=options.subset,
            split=options.split or "train",
            streaming=options.streaming,
            cache_dir=_cache_folder(Path(options.path), Path(datasets.config.HF_DATASETS_CACHE)),
        )
        if options.shuffle:  # By the library, so that a seed picks the same rows as in vLLM.
            rows = rows.shuffle(seed=options.seed)
        if "audio" not in (rows.column_names or ["audio"]):
            raise ValueError(f"it has no audio column, only {', '.join(rows.column_names)}")
        # Its own decoder needs FFmpeg's libraries on the machine.
        yield from map(_hub_clip, rows.cast_column("audio", datasets.Audio(decode=False)))
    except Exception as error:  # The library raises many kinds.
        raise StapesError(f"the data set {options.path} cannot be loaded: {error}") from None


def _cache_folder(local_copy: Path, default: Path) -> str | None:
    """A cache folder for this exact local copy of a data set, or None for one on the hub.

    The library knows a local copy by its name alone, and would return another copy's rows, or old ones.
    """
    if not local_copy.is_dir():
        return None
    files = sorted(
        (str(p), p.stat().st_size, p.stat().st_mtime_ns)
        for p in local_copy.resolve().rglob("*")
        if p.is_file()
    )
    return str(default / f"stapes-{hashlib.sha256(ascii(files).encode()).hexdigest()[:16]}")


def _hub_clip(row: dict[str, Any]) -> Clip:
    text = next((row[key] for key in TEXT_KEYS if isinstance(row.get(key), str)), None)
    audio, content = row["audio"]["path"] or "audio", row["audio"]["bytes"]
    if content is None and "://" in audio:  # A streamed row may only name its file on the hub.
        import fsspec

        with fsspec.open(audio) as file:
            content = file.read()
    return Clip(Path(audio), text, content=content)
