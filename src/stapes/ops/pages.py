"""Page arithmetic. It needs no PyTorch, so the scheduler can use it."""

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def slots_of(pages: list[int], start: int, stop: int) -> list[int]:
    """Where positions `start` to `stop` of a sequence lie in the pool."""
    return [pages[i // PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS for i in range(start, stop)]
