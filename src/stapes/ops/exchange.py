"""Passing tensors between ranks on a CPU through memory that they share."""

import mmap
import os

import torch
from torch import Tensor

# Only what is used of it takes up memory.
SLOT_BYTES = 32 << 20
# Each rank's count of turns has a cache line to itself.
_COUNTER_BYTES = 128


def new_region(ranks: int) -> str:
    """A path by which this user's other processes can open it, for as long as this one lasts."""
    descriptor = os.memfd_create("stapes-ranks")
    os.ftruncate(descriptor, ranks * (_COUNTER_BYTES + 2 * SLOT_BYTES))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class SharedExchange:
    """A decoding step makes dozens of exchanges, and one through gloo costs as much as several layers.

    There are two sets of slots. A rank writes to one again only after all have come to the turn between,
    and so have finished reading it.
    """

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        from stapes._native import meet

        with open(path, "r+b") as file:
            region = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int8)
        self._meet, self._rank, self._turn = meet, rank, 0
        self._counters = region[: ranks * _COUNTER_BYTES].view(torch.int64).view(ranks, -1)
        self._slots = region[ranks * _COUNTER_BYTES :].view(torch.float32).view(2, ranks, -1).unbind()

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Every rank's float32 `x`, valid until the next call."""
        self._turn += 1
        parts = self._slots[self._turn % 2][:, : x.numel()].view(-1, *x.shape).unbind()
        parts[self._rank].copy_(x)
        self._meet(self._counters, self._rank, self._turn)
        return list(parts)
