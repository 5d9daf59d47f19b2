"""Finished windows that outlive their process, so that an interrupted recording goes on where it was."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from stapes.audio.chunking import AudioChunk, Span
from stapes.speech.language_changes import LanguageHistory
from stapes.speech.window import WindowResult

NumberedChunks = Iterator[tuple[int, AudioChunk]]


@dataclass(frozen=True)
class FinishedWindow:
    """All that the rest of a transcription needs of a window."""

    spans: tuple[Span, ...]  # of its audio
    result: WindowResult
    languages: LanguageHistory | None


class Journal(Protocol):
    """Keeps a recording's finished windows, so that a later run need not decode them again."""

    async def load(self, channel: int) -> list[FinishedWindow]:
        """Return the channel's first windows, in order."""

    async def save(self, channel: int, index: int, window: FinishedWindow) -> None: ...


def still_valid(
    saved: list[FinishedWindow], chunks: NumberedChunks
) -> tuple[list[FinishedWindow], NumberedChunks]:
    """Return the saved windows that match the first chunks, and the chunks that remain to be decoded.

    Another release may have cut the recording elsewhere.
    """
    valid: list[FinishedWindow] = []
    for window, (index, chunk) in zip(saved, chunks, strict=False):
        if window.spans != chunk.spans:
            return valid, itertools.chain([(index, chunk)], chunks)
        valid.append(window)
    return valid, chunks
