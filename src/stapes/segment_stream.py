"""A transcription as its caller sees it: segments and progress, on the caller's own thread or event loop."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from stapes.errors import StapesError
from stapes.speech.transcript import Segment, Transcript
from stapes.utils.tasks import cancel_futures


class Progress(NamedTuple):
    done: float  # seconds of the recording
    total: float


Event = Segment | Progress | Future[Transcript]  # The future comes last, once it is done.
ProgressCallback = Callable[[float, float], object]


class SegmentStream:
    """Gives a recording's segments as they finish, to `for` or to `async for`, once.

    The work begins with the loop, and ends if the loop is left.
    """

    def __init__(
        self,
        start: Callable[[Callable[[Event], None]], Future[Transcript]],
        on_progress: ProgressCallback | None,
    ) -> None:
        self._start, self._on_progress = start, on_progress
        self._has_started, self._num_given = False, 0
        self._transcript: Transcript | None = None

    @property
    def transcript(self) -> Transcript:
        """The whole, with its warnings."""
        if self._transcript is None:
            raise StapesError("the transcript is there only once all segments have been read")
        return self._transcript

    def __iter__(self) -> Generator[Segment]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        work = self._begin(events.put)
        try:
            while self._transcript is None:
                yield from self._segments_of(events.get())
        finally:
            cancel_futures([work])

    async def __aiter__(self) -> AsyncGenerator[Segment]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # The caller's loop has been closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        work = self._begin(emit)
        try:
            while self._transcript is None:
                for segment in self._segments_of(await events.get()):
                    yield segment
        finally:
            cancel_futures([work])

    def _begin(self, emit: Callable[[Event], None]) -> Future[Transcript]:
        if self._has_started:
            raise StapesError("these segments have been read already; keep them in a list to read them again")
        self._has_started, work = True, self._start(emit)
        work.add_done_callback(emit)
        return work

    def _segments_of(self, event: Event) -> list[Segment]:
        if isinstance(event, Segment):
            self._num_given += 1
            return [event]
        if isinstance(event, Progress):
            if self._on_progress:
                self._on_progress(*event)
            return []
        self._transcript = event.result()
        return self._transcript.segments[self._num_given :]
