"""An all-gather between CPU ranks, through shared memory."""

import mmap
import os

import torch
from torch import Tensor

# The largest tensor that one rank can send; larger ones go through gloo. Only the part in use takes up
# memory.
SLOT_BYTES = 32 << 20
# Each rank's round counter has a cache line to itself.
_COUNTER_BYTES = 128


def new_region(ranks: int) -> str:
    """Create the shared memory. Returns a path by which this user's other processes can open it.

    The path is valid for as long as this process lives.
    """
    descriptor = os.memfd_create("stapes-ranks")
    os.ftruncate(descriptor, ranks * (_COUNTER_BYTES + 2 * SLOT_BYTES))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class SharedExchange:
    """Replaces gloo's all-gather, which costs as much as several layers and runs dozens of times a step.

    Two sets of slots alternate. A rank writes to a set again only after all ranks have reached the round in
    between, and so have finished reading it.
    """

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        from stapes._native import meet

        with open(path, "r+b") as file:
            region = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int8)
        self._barrier, self._rank, self._round = meet, rank, 0
        self._counters = region[: ranks * _COUNTER_BYTES].view(torch.int64).view(ranks, -1)
        self._slots = region[ranks * _COUNTER_BYTES :].view(torch.float32).view(2, ranks, -1).unbind()

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Return every rank's float32 `x`. The tensors are valid until the next call."""
        self._round += 1
        parts = self._slots[self._round % 2][:, : x.numel()].view(-1, *x.shape).unbind()
        parts[self._rank].copy_(x)
        self._barrier(self._counters, self._rank, self._round)
        return list(parts)
