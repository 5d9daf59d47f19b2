"""Page arithmetic. It needs no PyTorch, so the scheduler can use it."""

# Positions per page of the KV cache, which vLLM calls the block size. The native kernels are compiled for
# this value.
PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    """The number of pages that so many positions take."""
    return -(-tokens // PAGE_TOKENS)


def slots_of(pages: list[int], start: int, stop: int) -> list[int]:
    """The cache slots of positions `start` to `stop` of the sequence that holds `pages`."""
    return [pages[i // PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS for i in range(start, stop)]
