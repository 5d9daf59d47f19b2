"""Tensor parallelism: the ranks that share one model, each with some heads and columns of every layer."""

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

# In effect no limit: one rank may load for much longer than another, and the supervisor detects hangs.
_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Group:
    """One rank's view of its group. All ranks must call the collective methods in the same order."""

    rank: int = 0
    size: int = 1
    shared: SharedExchange | None = None

    @classmethod
    def join(cls, rank: int, size: int, rendezvous_file: str, device: torch.device) -> Self:
        # The ranks are on one machine and their ports have no authentication, so they listen on loopback.
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        store = dist.FileStore(rendezvous_file, size)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        group = cls(rank, size)
        return group._with_shared_memory() if device.type == "cpu" and chosen_kernels() else group

    def _with_shared_memory(self) -> Self:
        """Return the group with a `SharedExchange`, if every rank can open one."""
        path, shared = "", None
        with suppress(OSError, AttributeError):
            if self.rank == 0:
                path = new_region(self.size)
        with suppress(OSError):
            shared = SharedExchange(self.all_gather_objects(path)[0], self.rank, self.size)
        return replace(self, shared=shared) if all(self.all_gather_objects(shared is not None)) else self

    def shard(self, count: int) -> slice:
        """This rank's slice of `count` items. The last rank's may be shorter."""
        per_rank = -(-count // self.size)
        return slice(min(self.rank * per_rank, count), min((self.rank + 1) * per_rank, count))

    def local_heads(self, heads: int, description: str) -> int:
        """The number of heads on each rank. `description` names them in the error if they do not divide."""
        if heads % self.size:
            divisors = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
            raise StartupError(
                f"tensor_parallel_size {self.size} does not divide the {heads} {description}; "
                f"choose from {divisors}, or use data_parallel_size"
            )
        return heads // self.size

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks. It may be overwritten."""
        if self.size == 1:
            return x
        if x.device.type != "cpu":
            dist.all_reduce(x)
            return x
        # Add in rank order. In a ring all-reduce, the order for a row would depend on its batch.
        total, *rest = self._all_gather(x)
        for part in rest:
            total = total + part
        return total

    def gather_columns(self, x: Tensor, columns: int) -> Tensor:
        """Concatenate the ranks' shards into a matrix of `columns` columns."""
        if self.size == 1:
            return x
        parts = self._all_gather(F.pad(x, (0, -(-columns // self.size) - x.shape[1])))
        return torch.cat([part[:, : columns - i * part.shape[1]] for i, part in enumerate(parts)], 1)

    def all_gather_objects(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        if self.shared and x.nbytes <= SLOT_BYTES:
            return self.shared(x)
        dist.all_gather(parts := [x.new_empty(x.shape) for _ in range(self.size)], x.contiguous())
        return parts


SINGLE_RANK = Group()  # the group of a model that is not split
