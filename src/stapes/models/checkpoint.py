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

from stapes.errors import StartupError
from stapes.models.files import ModelFiles
from stapes.utils.files import FileState
from stapes.utils.heap import return_freed_memory

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_LAYOUTS = (*SAFETENSORS, "pytorch_model.bin", "pytorch_model.bin.index.json")


class Checkpoint(Protocol):
    def get(self, name: str, *shape: int) -> Tensor:
        """The named tensor, which must have this shape. A matrix may map its file: copy it to keep it."""

    def has(self, name: str) -> bool:
        """For the tensors that a checkpoint may go without."""


class StoredCheckpoint:
    """Safetensors or pickled files, whole or sharded."""

    def __init__(self, files: ModelFiles, layouts: tuple[str, ...] = _LAYOUTS) -> None:
        self._model = files.name
        paths = [_first_file(files, layouts)]
        # For all shards, whatever their names, so that a safetensors index cannot lead to a pickle.
        self._is_safetensors = paths[0].name in SAFETENSORS
        if paths[0].suffix == ".json":
            shards = files.read_json(paths[0].name).get("weight_map", {}).values()
            paths = [files.require(shard) for shard in sorted(set(shards))]
        self._paths = paths
        # Before any is opened, so that old weights can never pass for those of a newer file.
        self.states = [FileState.of(path) for path in paths]
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            try:
                self._readers |= _safetensors_readers(path) if self._is_safetensors else _pickle_readers(path)
            except Exception as error:  # Both readers raise many kinds for a damaged file.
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
        return sum(tensor.numel() for tensor in self._mapped().values())

    def fingerprint(self) -> str:
        """Identifies the weights by 64 values from every tensor, which training cannot leave alone."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._mapped().items()):
            middle = tensor.flatten()[tensor.numel() // 2 :][:64]
            digest.update(f"{name}:{tensor.numel()}".encode() + middle.float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _mapped(self) -> dict[str, Tensor]:
        """For a glance at every tensor, since opening a file for each would take most of a second."""
        tensors: dict[str, Tensor] = {}
        for path in self._paths:
            tensors |= load_file(path) if self._is_safetensors else _unpickled(path)
        return tensors


def _first_file(files: ModelFiles, layouts: tuple[str, ...]) -> Path:
    """The weights or their index, of a kind that the load format allows."""
    pickles = tuple(name for name in layouts if name not in SAFETENSORS)
    allowed = {"safetensors": SAFETENSORS, "pt": pickles}.get(files.load_format)
    if allowed is None:
        return files.require(*layouts)
    if path := files.find(*allowed):
        return path
    raise StartupError(
        f"{files.name} has no {' or '.join(allowed)}, and --load-format {files.load_format} allows no other "
        "weights. --load-format auto reads both safetensors and pickles"
    )


def _safetensors_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    def read(name: str) -> Tensor:
        # A mapping of its own, so that its pages leave this process together with the tensor.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    with safe_open(path, "pt") as file:
        return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def _unpickled(path: Path) -> dict[str, Tensor]:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {name: tensor.detach() for name, tensor in tensors.get("state_dict", tensors).items()}


def _pickle_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    return {name: tensor.contiguous for name, tensor in _unpickled(path).items()}


class DummyCheckpoint:
    """Random weights, for timing a shape without downloading it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device  # On a CPU, billions of values take minutes.

    def get(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 and name.endswith(".weight"):  # a norm's
            return torch.ones(shape)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, device=self._device).uniform_(-0.03, 0.03, generator=generator)

    def has(self, name: str) -> bool:
        return False
