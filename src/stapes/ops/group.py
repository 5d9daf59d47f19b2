"""The ranks that share one model. Each holds some heads, and some columns, of every layer."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from stapes.errors import StartupError
from stapes.ops.exchange import SLOT_BYTES, SharedExchange, new_region
from stapes.utils.native import chosen_kernels

T = TypeVar("T")

# One rank may load for much longer than another. It is the supervisor that judges what has hung.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Group:
    """All ranks must call the methods that exchange values in the same order."""

    rank: int = 0
    size: int = 1
    shared: SharedExchange | None = None

    @classmethod
    def join(cls, rank: int, size: int, meeting_file: str, device: torch.device) -> Self:
        # The ranks are on one machine, and their ports have no key.
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        store = dist.FileStore(meeting_file, size)  # type: ignore[attr-defined]
        store.set_timeout(_PATIENCE)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        group = cls(rank, size)
        return group._sharing_memory() if device.type == "cpu" and chosen_kernels() else group

    def _sharing_memory(self) -> Self:
        """If the system lets every rank do so."""
        path, shared = "", None
        with suppress(OSError, AttributeError):
            path = "" if self.rank else new_region(self.size)
        with suppress(OSError):
            shared = SharedExchange(self.everyones(path)[0], self.rank, self.size)
        return replace(self, shared=shared) if all(self.everyones(shared is not None)) else self

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. The last rank's may be shorter."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def own_heads(self, heads: int, whose: str) -> int:
        if heads % self.size:
            divisors = ", ".join(str(size) for size in range(1, heads + 1) if not heads % size)
            raise StartupError(
                f"tensor_parallel_size {self.size} does not divide the {heads} {whose}; "
                f"choose from {divisors}, or use data_parallel_size"
            )
        return heads // self.size

    def sum(self, x: Tensor) -> Tensor:
        """`x` may be overwritten."""
        if self.size == 1:
            return x
        if x.device.type != "cpu":
            dist.all_reduce(x)
            return x
        # In the order of the ranks. A ring would add each row in an order that depends on its batch.
        total, *rest = self._gathered(x)
        for part in rest:
            total = total + part
        return total

    def side_by_side(self, x: Tensor, columns: int) -> Tensor:
        """From each rank's `share` of `columns`."""
        if self.size == 1:
            return x
        parts = self._gathered(F.pad(x, (0, -(-columns // self.size) - x.shape[1])))
        return torch.cat([part[:, : columns - i * part.shape[1]] for i, part in enumerate(parts)], 1)

    def everyones(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def _gathered(self, x: Tensor) -> list[Tensor]:
        if self.shared and x.nbytes <= SLOT_BYTES:
            return self.shared(x)
        dist.all_gather(parts := [x.new_empty(x.shape) for _ in range(self.size)], x.contiguous())
        return parts


ALONE = Group()
