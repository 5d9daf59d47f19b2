"""Reading weights one tensor at a time, so that a whole float checkpoint is never in memory."""

import hashlib
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from stapes.errors import StartupError, is_out_of_memory
from stapes.models.files import ModelFiles
from stapes.utils.files import FileState
from stapes.utils.heap import return_freed_memory

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_WEIGHT_FILES = (*SAFETENSORS, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Training changes every value, so a few of each tensor identify the weights. The keys in verdicts.json depend
# on this number.
_FINGERPRINT_VALUES = 64
_DUMMY_RANGE = 0.03  # Dummy weights are uniform within this of zero.


class Checkpoint(Protocol):
    """A source of named weights: a model's files, or random values."""

    def get(self, name: str, *shape: int) -> Tensor:
        """The named tensor, which must have this shape. A matrix may map its file: copy it to keep it."""

    def has(self, name: str) -> bool:
        """Whether the tensor exists. Only optional tensors need to be asked for."""


class StoredCheckpoint:
    """Safetensors or pickled files, whole or sharded."""

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...] = _WEIGHT_FILES) -> None:
        self._model = files.name
        paths = [_find_weights(files, filenames)]
        # This holds for all shards, whatever their names, so that a safetensors index cannot lead to a
        # pickle.
        self._is_safetensors = paths[0].name in SAFETENSORS
        if paths[0].suffix == ".json":
            shards = files.read_json(paths[0].name).get("weight_map", {}).values()
            paths = [files.require(shard) for shard in sorted(set(shards))]
        self._paths = paths
        # Taken before any file is opened, so that old weights are never cached as those of a newer file.
        self.states = [FileState.of(path) for path in paths]
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            try:
                self._readers |= _safetensors_readers(path) if self._is_safetensors else _pickle_readers(path)
            except Exception as error:  # Both readers raise many kinds for a damaged file.
                if is_out_of_memory(error):
                    raise
                reason = str(error).partition("\n")[0]
                raise StartupError(f"{path} cannot be read ({reason}); download it again") from None

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self._readers:
            raise StartupError(f"{self._model} has no tensor named {name}")
        if len(shape) > 1:
            return_freed_memory()
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise StartupError(
                f"{self._model}: {name} is {tuple(tensor.shape)}, but the config implies {shape}"
            )
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(f"{self._model}: {name} is {tensor.dtype}; give the unquantised checkpoint")
        return tensor.clone() if tensor.ndim == 1 else tensor

    def has(self, name: str) -> bool:
        return name in self._readers

    def values(self) -> int:
        """The number of parameters."""
        return sum(tensor.numel() for tensor in self._map_all().values())

    def fingerprint(self) -> str:
        """A digest of the weights, which is the same however they are split into files."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._map_all().items()):
            middle = tensor.flatten()[tensor.numel() // 2 :][:_FINGERPRINT_VALUES]
            digest.update(f"{name}:{tensor.numel()}".encode() + middle.float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _map_all(self) -> dict[str, Tensor]:
        """Map every tensor at once. Opening the file for each, as `get` does, would take most of a second."""
        tensors: dict[str, Tensor] = {}
        for path in self._paths:
            tensors |= load_file(path) if self._is_safetensors else _load_pickle(path)
        return tensors


def _find_weights(files: ModelFiles, filenames: tuple[str, ...]) -> Path:
    """The first weight file or shard index that exists and that the load format allows."""
    pickles = tuple(name for name in filenames if name not in SAFETENSORS)
    allowed = {"safetensors": SAFETENSORS, "pt": pickles}.get(files.load_format)
    if allowed is None:
        return files.require(*filenames)
    if path := files.find(*allowed):
        return path
    raise StartupError(
        f"{files.name} has no {' or '.join(allowed)}, and --load-format {files.load_format} allows no other "
        "weights. --load-format auto reads both safetensors and pickles"
    )


def _safetensors_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    def read(name: str) -> Tensor:
        # Each tensor has its own mapping, so that its pages are released when it is freed.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    with safe_open(path, "pt") as file:
        return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def _load_pickle(path: Path) -> dict[str, Tensor]:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {name: tensor.detach() for name, tensor in tensors.get("state_dict", tensors).items()}


def _pickle_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    return {name: tensor.contiguous for name, tensor in _load_pickle(path).items()}


class DummyCheckpoint:
    """Random weights, for timing a shape without downloading it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device  # On a CPU, billions of values take minutes.

    def get(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 and name.endswith(".weight"):  # a norm's weight
            return torch.ones(shape)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, device=self._device).uniform_(
            -_DUMMY_RANGE, _DUMMY_RANGE, generator=generator
        )

    def has(self, name: str) -> bool:
        return False
