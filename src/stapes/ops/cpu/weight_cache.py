"""The weight cache: int8 layers kept on disk, so that the next start need not quantise them again."""

import json
import logging
import os
import shutil
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stapes.errors import StapesError
from stapes.ops.cpu.linear import Int8Weights
from stapes.ops.cpu.weight_store import SIZE_VARIABLE, LayerFolder, digest
from stapes.ops.memory import ALIGNMENT_BYTES
from stapes.ops.quantize import NUMERICS_VERSION
from stapes.utils.files import FileState, replacing
from stapes.utils.version import __version__

log = logging.getLogger(__name__)

# From 3 on, values are stored in the order of the kernels, so a change to that order needs a new version.
FORMAT_VERSION = 3
# Nothing is written that would leave less than this free. The cache only saves time.
_DISK_RESERVE_BYTES = 2 << 30
_LENGTH_BYTES = 8  # A safetensors file begins with the length of its header.


class WeightCache:
    """Loads and stores one checkpoint's layers, a file for each.

    A file that is missing, stale or damaged is no error, and is written again.
    """

    def __init__(self, sources: Sequence[FileState], variant: str) -> None:
        """`variant` names all that the layers depend on, apart from the checkpoint's files and their keys."""
        self._folder = LayerFolder(sources[0].path, variant)
        self._sources = [*sources]
        self._has_written, self._can_write = False, True
        self._folder.trim()  # The size limit may have been lowered, and this start may write nothing.

    def load(self, key: str) -> Int8Weights | None:
        """Read a layer, whose `values` map the file."""
        if (found := self._read(key)) is None:
            return None
        tensors, settings = found
        small: dict[str, Any] = {name: tensor.clone() for name, tensor in tensors.items() if name != "values"}
        return Int8Weights(tensors["values"], **small, **settings)

    def store(self, key: str, layer: Int8Weights) -> bool:
        tensors = {name: value for name, value in vars(layer).items() if isinstance(value, Tensor)}
        settings = {name: value for name, value in vars(layer).items() if name not in tensors}
        return self._write(key, tensors, settings)

    def load_tensors(self, key: str) -> dict[str, Tensor] | None:
        found = self._read(key)
        return found[0] if found else None

    def open_table(self, key: str) -> "StoredTable | None":
        """Open a matrix that was stored as the only tensor, under the name "values"."""
        with suppress(OSError):
            if tensors := self.load_tensors(key):
                return StoredTable(self._path(key), tensors["values"])
        return None

    def store_tensors(self, key: str, tensors: dict[str, Tensor]) -> bool:
        return self._write(key, tensors, {})

    def _read(self, key: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """A file's mapped tensors, and its settings. One that fails its checksum is deleted."""
        self._folder.mark_used()
        with suppress(OSError, SafetensorError, ValueError, TypeError, KeyError, IndexError, RuntimeError):
            with safe_open(self._path(key), "pt") as file:
                metadata = file.metadata()
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            version, settings = int(metadata["format_version"]), json.loads(metadata["settings"])
            if version == 1:  # It knew only one activation.
                settings["activation"] = "gelu" if settings.pop("gelu") else None
            checksum = self._checksum(version, key, metadata["settings"], tensors)
            if version <= FORMAT_VERSION and metadata["checksum"] == checksum:
                return tensors, settings
        with suppress(OSError):
            self._path(key).unlink()
        return None

    def _write(self, key: str, tensors: dict[str, Tensor], settings: dict[str, Any]) -> bool:
        """Say whether it was written. After the first failure, or once the cache is full, nothing is."""
        if not self._can_write:
            return False
        metadata = {"format_version": str(FORMAT_VERSION), "settings": json.dumps(settings)}
        metadata["checksum"] = self._checksum(FORMAT_VERSION, key, metadata["settings"], tensors)
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > self._folder.max_bytes:
            self._stop_writing()
            return False
        try:
            if not self._has_written:
                self._has_written = True
                self._folder.create()
                log.info("Keeping the int8 weights in %s, for a quicker start", self._folder.path)
            if shutil.disk_usage(self._folder.path).free < _DISK_RESERVE_BYTES + size:
                raise StapesError("the disk is nearly full")
            with replacing(self._path(key), durable=False) as file:
                file.writelines(_aligned(save(tensors, metadata)))
        except (OSError, StapesError) as error:
            self._can_write = False
            log.info("The int8 weights cannot be cached (%s); set STAPES_CACHE to start sooner", error)
        # After the write, so that of several processes the last to write sees what all have written.
        if not self._folder.trim():
            self._stop_writing()
        return self._can_write

    def _stop_writing(self) -> None:
        self._can_write = False
        log.info("Not all int8 weights fit in the cache; raise %s to start sooner", SIZE_VARIABLE)

    def _path(self, key: str) -> Path:
        return self._folder.path / f"{digest(key.splitlines()[0])}.safetensors"

    def _checksum(self, version: int, key: str, settings: str, tensors: dict[str, Tensor]) -> str:
        stamp = (version, NUMERICS_VERSION, __version__, self._sources)
        total = zlib.crc32(f"{stamp!r} {key} {settings}".encode())
        for name, tensor in sorted(tensors.items()):
            total = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), total)
            parts = [tensor]
            if name == "values":  # Summing both ways first is many times faster than a CRC of them all.
                parts = [tensor.view(torch.int64).sum(axis) for axis in (0, 1)]
            for part in parts:
                total = zlib.crc32(part.numpy().tobytes(), total)
        return str(total)


class StoredTable:
    """Looks up rows in a file. A mapping would come to hold the whole table, as pages are mapped in runs."""

    def __init__(self, path: Path, table: Tensor) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._start = os.fstat(self._descriptor).st_size - table.nbytes
        self._dtype, self._width, self._row_bytes = table.dtype, table.shape[1], table[0].nbytes

    def __call__(self, indices: Tensor) -> Tensor:
        if not len(indices):
            return torch.empty(0, self._width, dtype=torch.float32)
        size = self._row_bytes
        rows = (os.pread(self._descriptor, size, self._start + index * size) for index in indices.tolist())
        return (
            torch.frombuffer(bytearray().join(rows), dtype=self._dtype)
            .view(len(indices), self._width)
            .float()
        )


def _aligned(content: bytes) -> list[bytes | memoryview]:
    """The parts of a safetensors file, with its header padded so that `values` start on a cache line."""
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = content[_LENGTH_BYTES:end]
    start = json.loads(header).get("values", {}).get("data_offsets", [0])[0]
    header += b" " * (-(end + start) % ALIGNMENT_BYTES)
    return [len(header).to_bytes(_LENGTH_BYTES, "little"), header, memoryview(content)[end:]]
