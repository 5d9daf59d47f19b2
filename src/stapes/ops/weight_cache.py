"""Layers that are already in int8, kept on disk so that the next start need not round them again."""

import hashlib
import json
import logging
import re
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stapes import __version__
from stapes.errors import StapesError
from stapes.files import PARTIAL_FILES, FileState, cache_folder, replacing
from stapes.ops.cpu_linear import Int8Weights
from stapes.ops.quantize import NUMERICS_VERSION

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_DISK_RESERVE_BYTES = 2 << 30
# Anything younger may belong to a running start, or to a container that shares the folder but not the models.
_LEFTOVER_SECONDS = 24 * 3600


class WeightCache:
    """A file for each layer. One that is missing, stale or damaged is no error, and is written again."""

    def __init__(self, sources: Sequence[FileState], variant: str) -> None:
        """`variant` names all that the layers depend on, apart from the checkpoint's files and their keys."""
        self._source = sources[0].path
        self._folder = cache_folder() / "weights" / _digest(f"{self._source!r} {variant}")
        self._stamp = repr((FORMAT_VERSION, NUMERICS_VERSION, __version__, [*sources]))
        self._has_written, self._can_write = False, True

    def find(self, key: str) -> Int8Weights | None:
        """Its `values` map the file."""
        with suppress(OSError, SafetensorError, ValueError, TypeError, KeyError, IndexError, RuntimeError):
            with safe_open(self._path(key), "pt") as file:
                stored = file.metadata()
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if stored["checksum"] == self._checksum(key, stored["settings"], tensors):
                small = {name: tensor.clone() for name, tensor in tensors.items() if name != "values"}
                return Int8Weights(tensors["values"], **small, **json.loads(stored["settings"]))
        return None

    def keep(self, key: str, layer: Int8Weights) -> None:
        if not self._can_write:
            return
        tensors = {name: value for name, value in vars(layer).items() if isinstance(value, Tensor)}
        settings = json.dumps({name: value for name, value in vars(layer).items() if name not in tensors})
        stored = {
            "format_version": str(FORMAT_VERSION),
            "settings": settings,
            "checksum": self._checksum(key, settings, tensors),
        }
        try:
            if not self._has_written:
                self._begin()
            if shutil.disk_usage(self._folder).free < _DISK_RESERVE_BYTES + layer.values.nbytes:
                raise StapesError("the disk is nearly full")
            with replacing(self._path(key), durable=False) as file:
                file.write(save(tensors, stored))
        except (OSError, StapesError) as error:
            self._can_write = False
            log.info("The int8 weights cannot be cached (%s); set STAPES_CACHE to start sooner", error)

    def _begin(self) -> None:
        self._has_written = True
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # A checkpoint may be private.
        self._folder.mkdir(exist_ok=True)
        with suppress(OSError):  # It is there already, or this file system has no links.
            (self._folder / "source").symlink_to(self._source)
        for folder in self._folder.parent.iterdir():
            if re.fullmatch("[0-9a-f]{24}", folder.name):
                with suppress(OSError):
                    _delete_leftovers(folder)
        log.info("Keeping the int8 weights in %s, for a quicker start", self._folder)

    def _path(self, key: str) -> Path:
        return self._folder / f"{_digest(key.splitlines()[0])}.safetensors"

    def _checksum(self, key: str, settings: str, tensors: dict[str, Tensor]) -> str:
        total = zlib.crc32(f"{self._stamp} {key} {settings}".encode())
        for name, tensor in sorted(tensors.items()):
            total = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), total)
            parts = [tensor]
            if name == "values":  # Summing both ways first is many times faster than a CRC of them all.
                parts = [tensor.view(torch.int64).sum(axis) for axis in (0, 1)]
            for part in parts:
                total = zlib.crc32(part.numpy().tobytes(), total)
        return str(total)


def _delete_leftovers(folder: Path) -> None:
    """The layers of a checkpoint that is gone, and writes that were cut off."""
    cutoff, link = time.time() - _LEFTOVER_SECONDS, folder / "source"
    if link.is_symlink() and not link.exists() and folder.stat().st_mtime < cutoff:
        shutil.rmtree(folder)
    for partial in folder.glob(PARTIAL_FILES):
        if partial.stat().st_mtime < cutoff:
            partial.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
